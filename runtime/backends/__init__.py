"""A Backend is one kind of device, with its memory, IPC and fault codes. There are two: `cpu` and `cuda`."""
