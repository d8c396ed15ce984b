"""These are the programs that compile and run configs: the node, compile workers and device workers."""
