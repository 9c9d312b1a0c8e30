"""What a load restores, and from which files."""
