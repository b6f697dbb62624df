"""Exact frames from video files. Plain synchronous code that knows nothing of the engine."""
