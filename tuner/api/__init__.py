"""These are the front ends for Triton's autotuners and for callables. Each makes a `Workload` and runs a `Search`."""
