"""A folder that `tunepool run` puts on the path of every Python that its command starts."""
