"""Which frames a file has, and how to reach each of them."""
