"""NVIDIA GPUs: the order of work on them."""
