"""How a user's code and tensors travel to a worker, and how they are fingerprinted."""
