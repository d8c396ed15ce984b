"""Pools as their clients see them: local, remote or on Ray."""
