"""Runs in pieces what does not fit whole."""
