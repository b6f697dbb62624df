"""The bytes of a video, wherever they lie, and FFmpeg's demuxers over them."""
