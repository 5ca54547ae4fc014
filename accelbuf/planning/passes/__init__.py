"""Pure functions from a graph to an equal one."""
