"""Sources: they plan what to read, and touch no pixels."""
