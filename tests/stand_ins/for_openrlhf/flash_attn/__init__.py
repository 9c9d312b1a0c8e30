"""A stand-in for the names that OpenRLHF imports from flash-attn, which needs a GPU. No test calls them."""
