"""A node starts, kills and reaps the workers of one host, as its coordinator asks."""
