"""The version of tunepool, in a file of its own so that any layer can import it."""

__version__ = "0.1.0"
