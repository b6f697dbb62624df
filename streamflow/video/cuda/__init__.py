"""NVIDIA GPUs: the order of work on them, and decoding with their NVDEC hardware."""
