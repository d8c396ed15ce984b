"""Decides what runs where, for how long, and who is to blame."""
