"""From frame numbers to decoded frames."""
