"""The fitted model and its prediction interval."""
