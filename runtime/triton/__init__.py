"""The only code that touches Triton's internals."""
