"""Shape, stride and offset algebra, and its lowering to XLA ops. Knows nothing of devices."""
