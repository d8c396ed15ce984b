"""This package lets a client reach a pool, which may be local, remote or on Ray."""
