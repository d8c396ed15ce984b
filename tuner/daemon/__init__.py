"""A daemon is a coordinator that serves many clients. This package gives it its sockets, nodes and metrics."""
