"""Runnable examples: `python -m examples.demo`, and so on."""
