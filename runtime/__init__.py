"""What both a caller and a worker need in order to run a kernel."""
