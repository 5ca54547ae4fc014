"""The planner's intermediate forms, graphs and programs, and how a jaxpr becomes a graph."""
