"""Garbage collections, during the import of torch and at the exit, take a third of a short script's time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
