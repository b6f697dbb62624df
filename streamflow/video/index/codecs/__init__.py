"""What the headers within a stream say, so that a scan need not decode it."""
