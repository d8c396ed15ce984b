"""What crosses a socket between clients, coordinators and workers."""
