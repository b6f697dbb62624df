"""A pretrained object detector, as a module that `sf.model` can run."""

import itertools

import torch
from torch import nn

DEFAULT_MODEL = "facebook/detr-resnet-50"


class Detector(nn.Module):
    """From uint8 frames [B, T, H, W, C] to boxes in their pixels, with a score and a class each."""

    def __init__(self, detr):
        super().__init__()
        self.detr = detr
        self.classes = detr.config.id2label
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, frames):
        clips, count, height, width, _ = frames.shape
        found = self.detr(pixel_values=((frames.flatten(0, 1) / 255 - self.mean) / self.std).permute(0, 3, 1, 2))
        scores, labels = found.logits.softmax(-1)[..., :-1].max(-1)  # the last class is "nothing"
        centres, sizes = found.pred_boxes.split(2, -1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1) * centres.new_tensor([width, height] * 2)
        results = {"boxes": boxes, "scores": scores, "labels": labels}
        return {key: value.unflatten(0, (clips, count)).cpu() for key, value in results.items()}


def load_detector(name):
    """Load a DETR from the Hugging Face Hub, or from a folder."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig, logging

    logging.set_verbosity_error()  # it would list counters that only training uses
    config, renamed = DetrConfig.from_pretrained(name), None
    if getattr(config.backbone_config, "backbone", None) == "resnet50":
        # The same ResNet as transformers builds it, which spares us timm and torchvision.
        config.backbone_config, renamed = ResNetConfig(out_features=["stage4"]), resnet_names()
    detr, report = DetrForObjectDetection.from_pretrained(
        name, config=config, key_mapping=renamed, output_loading_info=True
    )
    if report["missing_keys"]:
        raise OSError(f"{name} lacks {len(report['missing_keys'])} of DETR's weights")
    return Detector(detr).to("cuda" if torch.cuda.is_available() else "cpu")


def resnet_names():
    """Return transformers' names for the weights of timm's ResNet-50."""
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for n in range(3):
        parts |= {f"conv{n + 1}": f"layer.{n}.convolution", f"bn{n + 1}": f"layer.{n}.normalization"}
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage, block, (old, new) in itertools.product(range(4), range(6), parts.items()):
        names[f"layer{stage + 1}.{block}.{old}"] = f"encoder.stages.{stage}.layers.{block}.{new}"
    return {f"backbone.conv_encoder.model.{old}.": f"backbone.model.{new}." for old, new in names.items()}
