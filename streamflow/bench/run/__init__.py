"""Running loaders in processes of their own, timing them, and checking their frames."""
