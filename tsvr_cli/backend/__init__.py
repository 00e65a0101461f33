"""Threads, block sizes, Cholesky factorization and fixed memory overheads."""
