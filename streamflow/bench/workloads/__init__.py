"""What the loaders are asked to do: the videos, the lists of clips, and the work without a loader or a video."""
