"""What it takes to reach a camera over a network."""
