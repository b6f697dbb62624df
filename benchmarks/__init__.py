"""The project's own measurements. They are not in the wheel: run `python -m benchmarks` in a checkout."""
