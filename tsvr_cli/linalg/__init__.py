"""Linear operators for dense, sparse and kernel design matrices. This package stores no targets or losses."""
