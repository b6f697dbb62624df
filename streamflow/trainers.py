"""Pipelines in Hugging Face's `Trainer`."""

import functools
import importlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from streamflow.engine.pipeline import Pipeline
from streamflow.errors import UsageError

_POSITION = "PipelinePosition"  # the key in a checkpoint's trainer_state.json


class TrainerMixin:
    """Lets Hugging Face's `Trainer` take pipelines as its datasets: `class VideoTrainer(sf.TrainerMixin, Trainer)`.

    Each item of a pipeline must be one batch of the model's arguments, as a dict. The pipeline makes the batches and
    takes its rank's part, so `data_collator` and the `dataloader_…` arguments have no effect. Still set
    `per_device_train_batch_size` to your batch size, since the Trainer counts its samples a second by it.

    Each checkpoint's `trainer_state.json` holds the training pipeline's state, so a resumed run goes on with the very
    next sample and decodes no earlier one, also on other ranks or with another batch size. `ignore_data_skip=True`
    starts the epoch again. Resuming needs a `Trainer` that has `get_resumed_dataloader`, as transformers 5.27 does.

    The Trainer takes all epochs to be equally long. Where the pipeline's are not, it is given their batches one after
    another all the same, so none is lost, and only the ends of its epochs fall elsewhere.
    """

    train_dataset: Any
    eval_dataset: Any

    def get_train_dataloader(self) -> Any:
        """Return the batches of the training pipeline."""
        trainer: Any = self
        if not isinstance(pipeline := self.train_dataset, Pipeline):
            return super().get_train_dataloader()  # type: ignore[misc]
        trainer.remove_callback(_position_callback())
        trainer.add_callback(_position_callback()(pipeline))
        try:
            return _Epochs(pipeline, len(pipeline))
        except TypeError:  # with no length, the Trainer reads each epoch to its end
            return pipeline

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return a pipeline as it is, since its state has put it in its place.

        Args:
            dataloader: What `get_train_dataloader` returned.
            num_batches: The batches that any other loader must pass over.
        """
        if isinstance(dataloader, Pipeline | _Epochs):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the pipeline to evaluate on.

        Args:
            eval_dataset: A pipeline, a dataset, or the name of one of the Trainer's own.
        """
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return chosen if isinstance(chosen, Pipeline) else super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the pipeline to predict on.

        Args:
            test_dataset: A pipeline or a dataset.
        """
        if isinstance(test_dataset, Pipeline):
            return test_dataset
        return super().get_test_dataloader(test_dataset)  # type: ignore[misc]


class _Epochs:
    """A pipeline's epochs as one run of batches, of which the Trainer takes as many as it counts to an epoch."""

    def __init__(self, pipeline: Pipeline, length: int) -> None:
        self.pipeline = pipeline
        self.placed = False  # by a state, or by the first epoch that the Trainer names
        self._length = length
        self._batches = self._read()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, self._length)

    def set_epoch(self, epoch: int) -> None:
        if not self.placed:
            self.pipeline.set_epoch(epoch)
        self.placed = True

    def close(self) -> None:
        self._batches.close()

    def _read(self) -> Generator[Any, None, None]:
        empty = False
        while not empty:
            empty = True
            for batch in self.pipeline:
                empty = False
                yield batch


@functools.cache
def _position_callback() -> Any:
    callbacks: Any = importlib.import_module("transformers.trainer_callback")

    class PipelinePosition(callbacks.TrainerCallback, callbacks.ExportableState):  # type: ignore[misc]
        def __init__(self, pipeline: Pipeline | None = None) -> None:
            self._pipeline = pipeline

        def state(self) -> dict[str, Any]:
            position = None if self._pipeline is None else self._pipeline.state_dict()
            return {"args": {}, "attributes": {}, "position": position}

        def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            # With restore_callback_states_from_checkpoint, this is a new callback that has no pipeline yet.
            loader = others["train_dataloader"]
            pipeline = self._pipeline = loader.pipeline if isinstance(loader, _Epochs) else loader
            saved = state.stateful_callbacks.setdefault(_POSITION, {}).get("position")
            if state.global_step and not args.ignore_data_skip:
                if saved is None:
                    raise UsageError("this checkpoint has no pipeline's position. Pass ignore_data_skip=True")
                pipeline.load_state_dict(saved)
                if isinstance(loader, _Epochs):
                    loader.placed = True

        def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            if isinstance(loader := others["train_dataloader"], _Epochs):
                loader.close()

    return PipelinePosition
