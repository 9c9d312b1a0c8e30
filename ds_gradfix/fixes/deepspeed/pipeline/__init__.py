"""The pipeline engine."""
