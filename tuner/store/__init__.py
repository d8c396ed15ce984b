"""The store keeps trials and winners on disk, so that they outlast the process that found them."""
