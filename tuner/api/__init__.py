"""Thin front ends to the search driver."""
