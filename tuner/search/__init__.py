"""Taking a workload to its result: from the store, through a pool, or failing that in the caller's own process."""
