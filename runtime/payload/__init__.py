"""This package sends a user's code and tensors to a worker, and fingerprints them."""
