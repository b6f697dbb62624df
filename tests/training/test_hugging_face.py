import importlib.util

import pytest
import torch

import streamflow as sf
from tests.conftest import missing, need_module
from tests.footage import make_video
from tests.training.launching import run

pytestmark = pytest.mark.slow


@pytest.mark.timeout(300)
def test_the_trainer_and_accelerate_resume_with_the_very_next_batch_on_two_ranks(tmp_path):
    for module in ("transformers", "accelerate"):
        importlib.util.find_spec(module) or missing(module)
    for number in range(9):  # so that one rank's last batch is all padding
        make_video(tmp_path / "videos" / "ab"[number % 2] / f"{number}.mp4", 12, start=100 * number)
    run("tests/training/hugging_face.py", tmp_path / "videos", tmp_path, ranks=2)
    first, second = (set((tmp_path / f"rank-{rank}").read_text().split()) for rank in range(2))
    assert len(first) == 6 and len(second) >= 5 and not first & second


def test_the_trainer_gets_every_sample_once_after_a_change_of_batch_size(tmp_path):
    transformers = need_module("transformers")
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, numbers):
            seen.extend(numbers.tolist())
            return {"loss": self.weight.sum()}

    class VideoTrainer(sf.TrainerMixin, transformers.Trainer):
        pass

    def train(size, steps, resume):
        loader = (
            sf.source(range(12), shuffle=True) | sf.batch(size) | sf.map(lambda rows: {"numbers": torch.tensor(rows)})
        )
        options = {"report_to": [], "use_cpu": True, "save_steps": steps, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=steps, **options)
        VideoTrainer(Model(1, 1), arguments, train_dataset=loader).train(resume_from_checkpoint=resume)

    train(2, 3, resume=False)
    train(6, 6, resume=True)  # by its steps, the Trainer is now in its second epoch
    plain = sf.source(range(12), shuffle=True)
    assert seen == [*plain, *plain]
