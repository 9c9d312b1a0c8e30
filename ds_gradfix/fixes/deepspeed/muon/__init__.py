"""DeepSpeed's Muon optimizer."""
