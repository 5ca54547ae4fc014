"""Finding and recovering device memory in an interactive session."""
