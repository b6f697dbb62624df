"""Pipelines in Hugging Face's `Trainer`."""

import functools
import importlib
from typing import Any

from streamflow.engine.pipeline import Pipeline
from streamflow.errors import UsageError

_POSITION = "PipelinePosition"  # the key in a checkpoint's trainer_state.json


class TrainerMixin:
    """Lets a `Trainer` take pipelines as its datasets: `class VideoTrainer(sf.TrainerMixin, Trainer): pass`.

    The pipelines do their own batching and sharding. Each checkpoint holds the training pipeline's position.
    """

    train_dataset: Any
    eval_dataset: Any

    def get_train_dataloader(self) -> Any:
        trainer: Any = self
        if not isinstance(pipeline := self.train_dataset, Pipeline):
            return super().get_train_dataloader()  # type: ignore[misc]
        trainer.remove_callback(_position_callback())
        trainer.add_callback(_position_callback()(pipeline))
        return pipeline

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Pipeline):  # it is there already, without having decoded anything
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return chosen if isinstance(chosen, Pipeline) else super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Pipeline):
            return test_dataset
        return super().get_test_dataloader(test_dataset)  # type: ignore[misc]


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
            pipeline = self._pipeline = others["train_dataloader"]
            saved = state.stateful_callbacks.setdefault(_POSITION, {}).get("position")
            if state.global_step and not args.ignore_data_skip:
                if saved is None:
                    raise UsageError("this checkpoint has no pipeline's position. Pass ignore_data_skip=True")
                pipeline.load_state_dict(saved)

    return PipelinePosition
