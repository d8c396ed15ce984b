"""A search takes a workload to its result: from the store, through a pool, or else in the caller's own process."""
