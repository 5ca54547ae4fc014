"""Skips what a mask hides. `skipping.py` is the pass."""
