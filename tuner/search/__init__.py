"""Spaces of configs."""
