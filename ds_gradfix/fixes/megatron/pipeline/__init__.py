"""The pipeline schedules, and embeddings that are tied across stages."""
