"""DeepSpeed's automatic tensor parallelism."""
