"""`resize`, `crop` and `flip`, and what their workers do."""
