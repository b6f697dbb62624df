from collections import defaultdict

import pytest
import torch

import streamflow as sf
from tests.conftest import need_module
from tests.training.numbered import all_shown, every_frame, make_dataset

pytestmark = pytest.mark.slow

LENGTHS = [20, 9, 14]
STEPS = 6  # in an epoch
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)


def make_loader(videos, shuffle=True):
    return sf.clips(videos, 4, shuffle=shuffle) | sf.decode() | sf.resize(32, 32) | sf.batch(2)


def plain_steps(videos, epochs, shuffle=True):
    loader = make_loader(videos, shuffle)
    return [all_shown([batch]) for _ in range(epochs) for batch in loader]


def loss_of(layer, batch):
    return torch.nn.functional.cross_entropy(layer(batch.frames.float().mean((1, 2, 3)) / 255), batch.labels)


def test_a_plain_loop_trains_on_the_batches_as_they_come(videos):
    loader, layer = make_loader(videos) | sf.to_device("cpu"), torch.nn.Linear(3, 3)
    optimizer, losses = torch.optim.SGD(layer.parameters(), 0.1), []
    for _ in range(2):
        loader.set_epoch(0)
        optimizer.zero_grad()
        losses.append(sum(loss_of(layer, batch) for batch in loader) / len(loader))
        losses[-1].backward()
        optimizer.step()
    assert len(loader) == STEPS and losses[1] < losses[0]


def test_an_ignite_engine_runs_whole_epochs_and_resumes_from_its_checkpoint(videos, tmp_path):
    engines, handlers, seen = need_module("ignite.engine"), need_module("ignite.handlers"), []

    def make_parts():
        engine = engines.Engine(lambda engine, batch: seen.append((engine.state.epoch, all_shown([batch]))))
        return {"engine": engine, "loader": make_loader(videos)}

    parts = make_parts()
    save = handlers.Checkpoint(parts, str(tmp_path))
    parts["engine"].add_event_handler(engines.Events.EPOCH_COMPLETED, save)
    parts["engine"].run(parts["loader"], max_epochs=2)
    parts = make_parts()
    handlers.Checkpoint.load_objects(parts, save.last_checkpoint)
    parts["engine"].run(parts["loader"], max_epochs=3)
    assert seen == [(step // STEPS + 1, shown) for step, shown in enumerate(plain_steps(videos, 3))]


@pytest.fixture
def lightning_job(videos, tmp_path):
    lightning = need_module("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.trained, self.validated = torch.nn.Linear(3, 3), [], []

        def training_step(self, batch, index):
            assert self.trainer.num_training_batches == STEPS
            self.trained.append((self.current_epoch, index, all_shown([batch])))
            return loss_of(self.layer, batch)

        def validation_step(self, batch, index):
            if not self.trainer.sanity_checking:
                self.validated.append(all_shown([batch]))
            self.log("loss", loss_of(self.layer, batch), batch_size=len(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None, **saving):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[saver], **QUIET)
        trainer.fit(module := Module(), make_loader(videos), make_loader(videos, False), ckpt_path=checkpoint)
        return module

    return fit


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:.*LeafSpec")
@pytest.mark.parametrize(
    ("saving", "step"), [({}, 6), ({"every_n_train_steps": 1}, 8), ({"every_n_train_steps": 1}, 6)]
)
def test_a_lightning_trainer_fits_validates_and_resumes_at_the_next_batch(
    videos, tmp_path, lightning_job, saving, step
):
    expected = [(*divmod(number, STEPS), shown) for number, shown in enumerate(plain_steps(videos, 3))]
    unbroken = lightning_job(**saving)
    assert unbroken.trained == expected
    assert unbroken.validated == plain_steps(videos, 3, shuffle=False)
    resumed = lightning_job(tmp_path / f"step={step}.ckpt", **saving)
    assert resumed.trained == expected[step:]
    assert torch.equal(resumed.layer.weight, unbroken.layer.weight)


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_lightning_reads_whole_epochs_of_streams_whose_length_varies(videos):
    lightning = need_module("lightning")
    loader, seen = sf.streams(videos, 2, 4, shuffle=True) | sf.decode() | sf.batch(), defaultdict(list)

    class Module(lightning.LightningModule):
        def train_dataloader(self):
            loader.set_epoch(self.current_epoch)
            return loader

        def training_step(self, batch):
            seen[self.current_epoch].append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1)])

    options = {"reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=5, accelerator="cpu", **options, **QUIET).fit(Module())
    assert any(len(seen[epoch]) < len(seen[epoch + 1]) for epoch in range(4))
    assert [sorted(all_shown(batches)) for batches in seen.values()] == [every_frame(LENGTHS)] * 5
