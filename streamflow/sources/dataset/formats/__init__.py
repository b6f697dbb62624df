"""The forms in which datasets are stored. Each file reads one into a `Listing`."""
