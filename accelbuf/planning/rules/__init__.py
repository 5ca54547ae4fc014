"""What is true of each primitive: its ways to run in pieces, its decomposition and its costs."""
