"""Train a tiny VideoMAE with Hugging Face's Trainer, with TSN's sampling, colour jitter, RandAugment and mixup.

    python examples/train_videomae.py VIDEOS OUT
    torchrun --nproc-per-node 2 examples/train_videomae.py VIDEOS OUT

VIDEOS has a folder for each class. It needs torchvision. Run it again to go on from the last checkpoint in OUT.
"""

import sys
from functools import partial

import torch
from transformers import Trainer, TrainingArguments, VideoMAEConfig, VideoMAEForVideoClassification
from transformers.trainer_utils import get_last_checkpoint

import streamflow as sf

FRAMES, SIDE = 4, 32


class VideoTrainer(sf.TrainerMixin, Trainer):
    pass


def augmentation():
    """Each transform draws once for a clip, so all its frames are changed alike."""
    from torchvision.transforms import v2

    return sf.augment(v2.Compose([v2.ColorJitter(0.4, 0.4, 0.4), v2.RandAugment(num_ops=2, magnitude=7)]))


def model_inputs(batch, classes, mixup=0.0):
    """Padding, whose label is -100, gets a target of zeros, and is mixed with nothing."""
    pixels, labels = batch.frames.float() / 127.5 - 1, batch.labels
    targets = (labels[:, None] == torch.arange(classes)).float()
    if mixup:
        rng, real = next(batch.clips()).rng, (labels >= 0).nonzero()[:, 0]
        share, others = rng.beta(mixup, mixup), real[rng.permutation(len(real))]
        for values in (pixels, targets):
            values[real] = share * values[real] + (1 - share) * values[others]
    return {"pixel_values": pixels, "labels": targets}


def soft_loss(outputs, targets, num_items_in_batch=None):
    return -(targets * outputs.logits.log_softmax(-1)).sum() / targets.sum().clamp(min=1)


def accuracy(prediction):
    real = prediction.label_ids.any(-1)
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids.argmax(-1))[real].mean()}


def make_trainer(videos, out, augment=None, **arguments):
    source = sf.clips(videos, frames=FRAMES, sampling="segments", shuffle=True)
    classes = len(source.classes)
    batches = sf.batch(2, layout="BTCHW") | sf.to_device("cpu")
    training = source | sf.decode() | sf.resize(short_side=40) | sf.crop(SIDE, SIDE, mode="random")
    training = training | augment if augment else training
    training = training | batches | sf.map(partial(model_inputs, classes=classes, mixup=0.8))
    validation = sf.clips(videos, frames=FRAMES, sampling="uniform") | sf.decode() | sf.resize(SIDE, SIDE)
    validation = validation | batches | sf.map(partial(model_inputs, classes=classes))

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = VideoMAEConfig(image_size=SIDE, patch_size=8, num_frames=FRAMES, num_labels=classes, **sizes)
    arguments = {"num_train_epochs": 2, "learning_rate": 1e-3, "save_steps": 2, "report_to": "none"} | arguments
    return VideoTrainer(
        VideoMAEForVideoClassification(config),
        TrainingArguments(out, use_cpu=not torch.cuda.is_available(), **arguments),
        train_dataset=training,
        eval_dataset=validation,
        compute_loss_func=soft_loss,
        compute_metrics=accuracy,
    )


if __name__ == "__main__":
    trainer = make_trainer(*sys.argv[1:], augment=augmentation())
    trainer.train(resume_from_checkpoint=get_last_checkpoint(trainer.args.output_dir))
    print(trainer.evaluate())
