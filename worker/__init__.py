"""The programs that compile and run candidates."""
