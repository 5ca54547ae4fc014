"""The splitting pass, which runs operations that exceed the budget in loops over tiles."""
