"""Encoding frames to files and streams."""
