"""Sequence parallelism (Ulysses), and computing a sequence in tiles."""
