"""How a user's code and tensors travel to a worker."""
