"""The `decode` stage, and what its workers do."""
