"""`tunepool run` puts this folder on the path of every Python that its command starts, for its `sitecustomize`."""
