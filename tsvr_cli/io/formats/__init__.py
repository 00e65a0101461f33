"""Readers that convert each supported file format into a table of raw columns."""
