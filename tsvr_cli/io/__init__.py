"""Readers for data files, writers for predictions, and serialization of models."""
