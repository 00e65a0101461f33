"""Twin support vector regression."""

__version__ = "0.1.0"
