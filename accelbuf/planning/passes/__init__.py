"""The planner's passes: pure functions that each turn a graph into an equivalent graph."""
