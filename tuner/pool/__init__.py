"""This package lets a client reach a pool, which may be private, a daemon's, or on Ray."""
