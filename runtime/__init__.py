"""This package holds what both a caller and a worker need in order to run a kernel."""
