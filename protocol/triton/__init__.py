"""The one seam to Triton's internals."""
