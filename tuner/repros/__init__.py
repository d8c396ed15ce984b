"""This package writes reproducers: scripts that show a trial's failure with nothing but torch and Triton."""
