"""This package writes results to files: JSON, CSV, vLLM's and SGLang's configs, and an HTML report."""
