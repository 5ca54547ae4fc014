"""Other libraries' own loops, run in a pool."""
