"""Combine the ranks' ledgers and judge a step. Every rank computes the same verdict from the same numbers."""
