"""Device workers."""
