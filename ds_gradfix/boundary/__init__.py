"""What crosses between pipeline stages: descriptions and their transport. Knows torch alone."""

PROTOCOL = 2  # raise this with any change to what ranks send
