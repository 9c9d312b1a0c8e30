"""What crosses between pipeline stages: descriptions and their transport. Knows torch alone."""
