"""A camera's own packets, kept in memory and written to files. Nothing here decodes or encodes a video."""
