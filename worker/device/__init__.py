"""A device worker checks and times configs on one device, on its own copies of the inputs."""
