"""Streaming pipelines from video files and cameras to tensors."""
