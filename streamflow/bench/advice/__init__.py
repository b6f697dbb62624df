"""The advice benchmark: plants a bottleneck, does what the diagnosis says, and measures again."""
