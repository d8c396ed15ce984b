"""A table is a small JSON file of winning configs, which a library ships and which needs no store."""
