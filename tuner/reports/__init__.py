"""This package writes results to files: JSON, CSV, vLLM's configs and an HTML report."""
