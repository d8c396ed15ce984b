"""The daemon's sockets, nodes and metrics."""
