"""The `live` source: its cameras, and their way into a pipeline."""
