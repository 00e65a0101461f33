"""Kernel families, the learned kernel, and exact and approximate kernel representations."""
