"""NVIDIA DALI as a source, and as a stage."""
