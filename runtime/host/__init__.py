"""This host's environment variables, processes and files."""
