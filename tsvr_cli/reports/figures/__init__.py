"""Matplotlib figures of models and studies. This package requires the `plot` extra."""
