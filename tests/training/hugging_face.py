"""One rank of a job under the Trainer, and then under accelerate. It checks that each resumes with the next batch."""

import sys
import zlib
from pathlib import Path

from accelerate import Accelerator
from torch.nn.utils import parameters_to_vector

from examples.train_videomae import make_trainer

videos, out = sys.argv[1], Path(sys.argv[2])


def checksum(inputs):
    return zlib.crc32(inputs["pixel_values"].numpy().tobytes() + inputs["labels"].numpy().tobytes())


def train(name, checkpoint=None, **arguments):
    trainer, seen = make_trainer(videos, out / name, disable_tqdm=True, logging_nan_inf_filter=False, **arguments), []
    step = trainer.training_step
    trainer.training_step = lambda model, inputs, *more: seen.append(checksum(inputs)) or step(model, inputs, *more)
    trainer.train(resume_from_checkpoint=checkpoint and str(out / checkpoint))
    trainer.accelerator.wait_for_everyone()
    return trainer, seen, parameters_to_vector(trainer.model.parameters())


trainer, whole, weights = train("whole", save_steps=1)
assert len(whole) == 6 and weights.isfinite().all()
metrics = trainer.evaluate()
assert 0 <= metrics["eval_accuracy"] <= 1 and 0 < metrics["eval_loss"] < 5
for steps in (2, 3, 4):  # within an epoch, at its end, and within the next
    options = {"restore_callback_states_from_checkpoint": steps == 4, "save_steps": 1}
    resumed, rest, again = train(f"from-{steps}", f"whole/checkpoint-{steps}", **options)
    assert rest == whole[steps:] and again.isfinite().all(), steps
    assert resumed.train_dataset.stats()["decode"].items <= 2 * len(rest)
_, pairs, _ = train("pairs", save_steps=1, gradient_accumulation_steps=2)
assert train("rest", "pairs/checkpoint-1", gradient_accumulation_steps=2)[1] == pairs[2:] == whole[2:]

saving, loading = Accelerator(cpu=True), Accelerator(cpu=True)
first, second = (make_trainer(videos, out).train_dataset for _ in range(2))
saving.register_for_checkpointing(first)
loading.register_for_checkpointing(second)
next(iter(first))
saving.save_state(out / "accelerate")
saving.wait_for_everyone()
loading.load_state(out / "accelerate")
assert list(map(checksum, second)) == whole[1:3]
(out / f"rank-{saving.process_index}").write_text(" ".join(map(str, whole)))
