"""What stages count, and what that says about the bottleneck."""
