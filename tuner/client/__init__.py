"""The caller's side of a search."""
