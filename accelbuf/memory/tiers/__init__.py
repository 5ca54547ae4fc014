"""Copies off the device: the host, the spill file and users' files."""
