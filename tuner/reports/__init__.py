"""This package writes results as reports and as other programs' config files, and prunes and compares results."""
