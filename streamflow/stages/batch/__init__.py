"""`batch` and `unbatch`."""
