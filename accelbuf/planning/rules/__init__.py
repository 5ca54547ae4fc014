"""Facts about each primitive: how it is tiled, how it is decomposed, and what it costs."""
