"""Skips the computation that a mask hides. The pass's entry point is in `skipping.py`."""
