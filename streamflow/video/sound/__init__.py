"""The sound that goes with a video's frames."""
