"""What crosses between ranks: descriptions, transport and agreement. Knows torch alone."""
