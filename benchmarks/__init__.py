"""Speed and memory targets. `python -m benchmarks` runs them all."""
