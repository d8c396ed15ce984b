"""The `tunepool` command."""
