"""Re-encoded copies of a dataset that read fast."""
