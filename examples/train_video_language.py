"""Train a tiny Qwen2-VL to say which way a ball rolls, on rows with no, one and two videos.

    torchrun --nproc-per-node 2 examples/train_video_language.py

It needs transformers and torchvision, and neither TorchCodec nor FFmpeg: after `enable()`, streamflow reads the videos
inside transformers' own processor. For a real job, load the model and its processor with `from_pretrained`.
"""

import argparse
import itertools
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration, Qwen2VLVideoProcessor

import streamflow as sf
import streamflow.compat

streamflow.compat.enable("transformers")

WORDS = ["<pad>", "<start>", "<video>", "<end>", "<image>", "which", "way?", "nowhere", "left", "right", "."]
PAD, START, VIDEO, END, IMAGE = range(5)
PATCH = 8
processor = Qwen2VLVideoProcessor(patch_size=PATCH, min_pixels=32 * 32, max_pixels=32 * 48, do_sample_frames=True)


def make_rows(folder):
    paths = [str(path) for path in sorted(Path(sf.sample_videos(folder, count=6, frames=12)).glob("*/*.mp4"))]
    chosen = [[]] * 4 + [[path] for path in paths] + [list(pair) for pair in itertools.permutations(paths[1:5], 2)]
    return [
        {"videos": videos, "answer": [Path(path).parent.name for path in videos] or ["nowhere"]} for videos in chosen
    ]


def encode(row):
    """Return a row's tokens, and the patches of its videos. This runs on the loader's threads."""
    seen = dict(processor(videos=row["videos"], num_frames=2, return_tensors="pt")) if row["videos"] else {}
    prompt = []
    for grid in seen.get("video_grid_thw", ()):
        prompt += [START, *[VIDEO] * (int(grid.prod()) // processor.merge_size**2), END]
    prompt += map(WORDS.index, ["which", "way?"])
    answer = [WORDS.index(word) for word in [*row["answer"], "."]]
    return seen | {"input_ids": torch.tensor(prompt + answer), "labels": torch.tensor([-100] * len(prompt) + answer)}


def collate(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=PAD)
    batch = {"input_ids": tokens, "attention_mask": (tokens != PAD).long(), "mm_token_type_ids": 2 * (tokens == VIDEO)}
    batch["labels"] = pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=-100)
    for key in ("pixel_values_videos", "video_grid_thw"):
        if parts := [row[key] for row in rows if key in row]:
            batch[key] = torch.cat(parts)
    return batch


def make_model():
    text = {"vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": None, "eos_token_id": None}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": PATCH}
    tokens = {
        "video_token_id": VIDEO,
        "image_token_id": IMAGE,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
    }
    return Qwen2VLForConditionalGeneration(Qwen2VLConfig(text_config=text, vision_config=vision, **tokens))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/video_language")
    parser.add_argument("--epochs", type=int, default=50)
    arguments = parser.parse_args()
    rows = make_rows(arguments.folder)
    torch.manual_seed(0)
    model = trained = make_model()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        # A rank whose batch has no video leaves the vision tower unused.
        trained = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    loader = sf.source(rows, shuffle=True, shard="auto") | sf.map(encode, workers=2) | sf.batch(3, collate=collate)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=arguments.epochs * len(loader))
    for _ in range(arguments.epochs):
        for batch in loader:
            trained(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    if not dist.is_initialized() or dist.get_rank() == 0:
        for count in range(3):
            batch = collate([encode(row) for row in rows if len(row["videos"]) == count])
            said, wanted = model(**batch).logits[:, :-1].argmax(-1), batch["labels"][:, 1:]
            right = ((said == wanted) | (wanted < 0)).all(1).float().mean()
            print(f"Rows with {count} video{'s' * (count != 1)}: {right:.0%} right, of those that it was trained on")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
