"""This package holds spaces of configs, and the strategies that choose among them."""
