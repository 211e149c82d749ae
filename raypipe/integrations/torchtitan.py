"""torchtitan's data loader interface, over a pipeline."""

import copy
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

from raypipe.batch.batch import Batch
from raypipe.config.hub import Commits
from raypipe.errors import ConfigError
from raypipe.integrations.checks import refuse_broken, require, require_next_token
from raypipe.integrations.feeding import list_cuts
from raypipe.pipeline import Pipeline

require("PipelineDataLoader", "torchtitan")

from grain.python import ReadOptions
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import DatasetBuildContext, TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX

__all__ = ["PipelineDataLoader"]


class PipelineDataLoader(BaseDataLoader):
    """Gives torchtitan a pipeline's steps as microbatches. Its state is the same on all ranks, whatever their number.

    torchtitan itself divides the loss by a step's targets, so nothing is scaled here.
    """

    _trained_commits: ClassVar[Commits] = {}
    """The commits of the hub data sets that this process trains on. At others, a holdout would have other samples."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """The `dataloader` section of a torchtitan config that trains on a pipeline."""

        pipeline: Pipeline | str | os.PathLike[str]
        """A pipeline, or the path of its config file."""
        repeat: bool = True
        """Whether to go on after the first epoch. torchtitan's validator sets this by itself."""
        allow_source_changes: bool = False
        """It is given to `Loader.load_state_dict` on a resume."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        tokenizer: Any = None,
        **others: Any,
    ) -> None:
        given = config.pipeline if isinstance(config.pipeline, Pipeline) else Pipeline.from_yaml(config.pipeline)
        pipeline = _fit_pipeline(given, max_context_length, num_tokens_per_microbatch)
        counts = {cut.batches for cut in list_cuts(pipeline.config.batch, dp_world_size)}
        if len(counts) > 1:
            raise ConfigError("torchtitan's steps all have one size. Remove the schedule from batch.global_size.")
        (self._step_batches,) = counts
        self._step_tokens = self._step_batches * dp_world_size * num_tokens_per_microbatch
        # The trainer passes `dp_ranks`. The validator, which has no steps, does not.
        self._is_step_checked, self._handed_out = "dp_ranks" not in others, 0
        if "dp_ranks" in others:
            PipelineDataLoader._trained_commits = pipeline._commits
        elif pipeline.config.sources[0].is_validation and self._trained_commits:
            pipeline._commits = self._trained_commits
        self._pipeline = pipeline
        pipeline._attempt(self._refuse_pairs)
        self.max_num_documents, self._repeat = config.max_num_documents, config.repeat
        self._allow_source_changes = config.allow_source_changes
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=ReadOptions(),
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)
        self.loader = pipeline.loader(rank=dp_rank, world_size=dp_world_size, device="cpu")

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        self._refuse_pairs()
        for batch in iter(partial(next, self.loader, None), None) if self._repeat else self.loader:
            microbatch = self._flatten(batch)
            self._handed_out += 1
            if not self._is_step_checked:
                parts = {field.name: getattr(microbatch, field.name) for field in fields(microbatch)}
                microbatch = WatchedMicrobatch(**parts, on_use=self._check_step)
            yield microbatch

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's state for torchtitan's checkpoint.

        The state is one string, because its keys depend on the sources and a checkpoint's keys cannot change.
        torchtitan asks for a state before it loads one. That state is empty if the newest commit cannot be opened.
        """
        return {"loader": json.dumps(self.loader.state_dict() if self.loader._opened else None)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from what `state_dict` returned, with any number of ranks."""
        self.loader.load_state_dict(json.loads(state_dict["loader"]), self._allow_source_changes)

    def close(self) -> None:
        """Releases the loader's threads, actors and memory."""
        self.loader.close()

    def _refuse_pairs(self) -> None:
        if self._pipeline.has_pairs:
            raise ConfigError(
                "The pipeline holds preference pairs, and torchtitan would train on the rejected sides too."
            )

    def _flatten(self, batch: Batch) -> TokenizedTrainingMicrobatch:
        """The rows' real tokens go end to end, as torchtitan has room for only a few stretches of padding."""
        if self.max_num_documents and batch.num_examples > self.max_num_documents:
            raise ConfigError(
                f"A microbatch of step {batch.step} holds {batch.num_examples} documents, but "
                f"dataloader.max_num_documents is {self.max_num_documents}. Raise that. You can resume afterwards."
            )
        is_real = batch.attention_mask
        ids, labels, positions = (batch[key][is_real].numpy() for key in ("input_ids", "labels", "position_ids"))
        return self._collate([TextSequence(input_ids=ids, labels=labels, positions=positions)])

    def _check_step(self) -> None:
        """torchtitan does not tell a loader the size of its steps, but it fetches a whole one before it uses any."""
        if not self._is_step_checked and self._handed_out != self._step_batches:
            raise ConfigError(
                f"torchtitan takes {self._handed_out} microbatches for a step, but a step of the pipeline has "
                f"{self._step_batches} on each rank. Set training.num_tokens_per_train_step to {self._step_tokens}, "
                "or change batch.global_size."
            )
        self._is_step_checked = True


@dataclass(kw_only=True, slots=True)
class WatchedMicrobatch(TokenizedTrainingMicrobatch):
    """Tells when the trainer begins to use it."""

    on_use: Callable[[], None]

    def as_input_dict(self) -> dict[str, Any]:
        self.on_use()
        return TokenizedTrainingMicrobatch.as_input_dict(self)


def _fit_pipeline(pipeline: Pipeline, max_context_length: int, microbatch_tokens: int) -> Pipeline:
    """Gives a pipeline with the same steps, which are cut up and labelled as torchtitan needs them."""
    batch, seq_len = pipeline.config.batch, max(pipeline.config.packing.lengths)
    rules = {
        f"packing.seq_len is {seq_len}, but the model's max_context_length is {max_context_length}. Lower seq_len.": (
            seq_len > max_context_length
        ),
        f"A microbatch holds whole rows. Make training.num_tokens_per_microbatch_per_dp_rank a multiple of {seq_len}, "
        "which is packing.seq_len.": microbatch_tokens % seq_len,
    }
    refuse_broken(rules)
    require_next_token("torchtitan", [pipeline], ("next_token", "shifted"))
    decided = {"micro_size": microbatch_tokens // seq_len, "labels": "shifted", "ignore_index": IGNORE_INDEX}
    decided["first_position"] = 0  # To torchtitan, each position 0 starts a document.
    fitted = copy.copy(pipeline)  # A copy stays at the same commits of hub data sets as the validation pipelines.
    fitted.config = pipeline.config.model_copy(update={"batch": batch.model_copy(update=decided)})
    return fitted
