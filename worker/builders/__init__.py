"""Compile workers."""
