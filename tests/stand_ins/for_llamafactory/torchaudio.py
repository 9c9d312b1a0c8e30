"""A stand-in for torchaudio, which LLaMA-Factory imports even for text, and which has no build for this torch."""
