"""The kinds of device: their memory, IPC and faults."""
