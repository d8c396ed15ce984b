"""This package deals with this host's environment variables, processes and files."""
