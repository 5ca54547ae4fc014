"""Runs functions over buffers."""
