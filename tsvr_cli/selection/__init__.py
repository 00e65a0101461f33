"""Model selection: splits, search spaces and held-out errors."""
