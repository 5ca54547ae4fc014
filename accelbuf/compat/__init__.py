"""All that differs between backends or JAX versions, each chosen by capability."""
