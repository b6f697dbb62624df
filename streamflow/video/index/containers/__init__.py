"""What FFmpeg's demuxers know and don't tell: where a container's structure is broken, and how it crops."""
