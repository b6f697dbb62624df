"""TorchCodec 1.0's interface for reading on the CPU. Put `streamflow.compat.` before `torchcodec` in your imports."""

from streamflow.compat.torchcodec import decoders, samplers, transforms
from streamflow.compat.torchcodec.decoders import AudioDecoder, VideoDecoder
from streamflow.compat.torchcodec.results import AudioSamples, Frame, FrameBatch

__all__ = ["AudioDecoder", "AudioSamples", "Frame", "FrameBatch", "VideoDecoder", "decoders", "samplers", "transforms"]
