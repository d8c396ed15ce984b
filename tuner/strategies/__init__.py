"""Spaces of configs, and the strategies that choose among them."""
