"""From decoded frames to cropped, resized and coloured pixels."""
