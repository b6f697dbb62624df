"""Asyncio streaming pipelines from video files and cameras to tensors."""

from streamflow.engine.pipeline import Pipeline
from streamflow.errors import OverloadedError, StreamflowError, UsageError, VideoError, VideoWarning, WorkerError
from streamflow.footage import sample_lerobot, sample_videos
from streamflow.items import Batch, Clip
from streamflow.monitor.exporter import metrics_collector, serve_metrics
from streamflow.monitor.preview import preview
from streamflow.monitor.trace import trace
from streamflow.sources.clips import clips
from streamflow.sources.iterable import source
from streamflow.sources.lerobot.source import lerobot
from streamflow.sources.live.source import live
from streamflow.sources.streams import streams
from streamflow.stages import fuse as _fuse  # noqa: F401  (it declares the rules of the fuse pass)
from streamflow.stages.batch.stage import batch
from streamflow.stages.batch.unbatch import unbatch
from streamflow.stages.cache import cache
from streamflow.stages.dali.stage import dali
from streamflow.stages.decode.stage import decode
from streamflow.stages.device import to_device
from streamflow.stages.pixels.augment import augment
from streamflow.stages.pixels.stage import crop, flip, resize
from streamflow.stages.pixels.views import views
from streamflow.stages.tensors import normalize, pathway
from streamflow.stages.user.flat_map import flat_map
from streamflow.stages.user.functions import filter, map
from streamflow.stages.user.model import model
from streamflow.stages.user.stateful import stateful
from streamflow.stages.whole_videos import WholeVideo, whole_videos
from streamflow.stages.window import window
from streamflow.stages.write import write
from streamflow.trainers import TrainerMixin
from streamflow.video.header import read_header
from streamflow.video.sound.sound import Sound
from streamflow.video.video import Video

__all__ = [
    "Batch",
    "Clip",
    "OverloadedError",
    "Pipeline",
    "Sound",
    "StreamflowError",
    "TrainerMixin",
    "UsageError",
    "Video",
    "VideoError",
    "VideoWarning",
    "WholeVideo",
    "WorkerError",
    "augment",
    "batch",
    "cache",
    "clips",
    "crop",
    "dali",
    "decode",
    "filter",
    "flat_map",
    "flip",
    "lerobot",
    "live",
    "map",
    "metrics_collector",
    "model",
    "normalize",
    "pathway",
    "preview",
    "read_header",
    "resize",
    "sample_lerobot",
    "sample_videos",
    "serve_metrics",
    "source",
    "stateful",
    "streams",
    "to_device",
    "trace",
    "unbatch",
    "views",
    "whole_videos",
    "window",
    "write",
]
