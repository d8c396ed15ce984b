"""This package defines what crosses a socket between clients, coordinators, nodes and workers.

It imports neither torch nor Triton.
"""
