"""What crosses between pipeline stages: descriptions and their transport. Knows torch alone."""

PROTOCOL = 3  # raise this with any change to what ranks send
