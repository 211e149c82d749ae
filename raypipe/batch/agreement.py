"""Whether a model would learn the right thing from a pipeline's batches, found out by running it.

Most checks change some tokens, keep all shapes, and see whether outputs move that should not depend on those tokens.
A sound model then repeats the same arithmetic, so these checks work at any precision.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from raypipe.batch.families import advise_padding, shares_lines
from raypipe.batch.probe import Lookups, Output, Probe, ProbeError, is_sentence_model
from raypipe.batch.spec import BatchSpec
from raypipe.errors import ConfigError, printable
from raypipe.objectives.base import ModelKind
from raypipe.objectives.causal import Causal
from raypipe.stages.metadata import Metadata
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array

logger = logging.getLogger(__name__)

_LENGTH = 7
"""The tokens in each document of a probe."""
_LEAST_CHANGE, _NOISE_FACTOR = 1e-5, 4
"""A relative change of outputs counts if it is over the first, and over the second times the model's own noise."""
_ROUNDING = 0.1
"""Where two batches differ in shape, rounding in bf16 may change outputs by a few percent."""
_KINDS: dict[ModelKind, tuple[str, str]] = {
    "causal": ("predicts the next token", "causal, or to generation for prompts"),
    "masked": ("predicts tokens from both sides", "masked"),
    "classifier": ("gives scores for a whole text", "classification"),
    "embedder": ("gives embeddings, and has no head", "contrastive"),
}
"""What each kind of model does, and the objective that suits it."""


def check_agreement(model: torch.nn.Module, metadata: Metadata, spec: BatchSpec) -> bool:
    """Raises a `ConfigError` at the first disagreement. Gives whether packed documents were seen to be kept apart."""
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model should be a torch.nn.Module, not a {type(model).__name__}.")
    probe = Probe(model)
    checks = _Checks(probe, metadata, spec)
    steps = [checks.tables, checks.kind, checks.labels, checks.positions, checks.documents, checks.padding]
    failures = []
    with probe.undisturbed():
        for step in steps:
            try:
                step()
            except ProbeError as error:
                failures.append(str(error))
    if failures:
        logger.warning("The model could not be checked in full, as a probe did not run: %s", printable(failures[0]))
    return checks.keeps_apart


class _Checks:
    keeps_apart = False

    def __init__(self, probe: Probe, metadata: Metadata, spec: BatchSpec) -> None:
        self.probe, self.metadata, self.spec = probe, metadata, replace(spec, kept=(), objective=Causal())
        self.padded = replace(self.spec, layout="padded", width=None, padding_side="right")
        self.config: Any = getattr(probe.model, "config", None)
        self.is_transformers = hasattr(self.config, "model_type")
        self.seq_len = max(metadata.config.packing.lengths)
        self.length = max(min(_LENGTH, self.seq_len // 2), 2)
        self.table_sizes = {one.num_embeddings for one in probe.model.modules() if isinstance(one, torch.nn.Embedding)}
        # Every rank draws the same ids. The lowest and the highest ones often have special meanings.
        limit = min(_safe_ids(probe.model, self.table_sizes), metadata.vocab_size or 2**15, 2**15)
        ids = np.random.default_rng(0).permutation(np.arange(limit // 8, limit - limit // 8))
        self.texts: Array = np.resize(ids[: 2 * (len(ids) // 2) - 1 or 1], (4, self.length))
        """Four documents."""

    def tables(self) -> None:
        """The tables of tokens and of learned positions must have a row for all that a batch can hold."""
        text, lookups = self.texts[0], Lookups()
        with suppress(ProbeError), lookups:  # What it has looked up by then still tells.
            self.probe.run(self.probe.batch([[text]], replace(self.padded, pad_id=0)))
        for indices, rows in lookups.seen:
            if rows not in self.table_sizes:  # Under tensor parallelism a rank holds a part of a table.
                continue
            if indices == text.tolist() and rows <= (largest := _largest_id(self.metadata)):
                raise ConfigError(
                    f"The model has embeddings for {rows} tokens, but batches can hold the id {largest}. Use the "
                    f"model's own tokenizer, or add rows, as with model.resize_token_embeddings({largest + 1})."
                )
            # A table that is looked up from end to end holds the virtual tokens of prompt tuning.
            is_positions = len(indices) == len(text) and (np.diff(indices) == 1).all() and indices != text.tolist()
            if is_positions and 0 < (room := rows - indices[0]) < self.seq_len and room != len(text):
                raise ConfigError(
                    f"The model has learned positions for {room} tokens, but packing.seq_len is {self.seq_len}. "
                    f"Set packing.seq_len to {room} or less."
                )

    def kind(self) -> None:
        """The model must be of the objective's kind. What a causal batch can serve is left to `labels`."""
        name, objective = self.metadata.config.objective.type, self.metadata.objective
        if name == "causal":
            return
        is_classifier = name == "classification" and not hasattr(self.probe.model, "generate")  # BART may be one.
        if self.is_transformers and getattr(self.config, "is_encoder_decoder", False) and not is_classifier:
            raise ConfigError(f"The model is a sequence-to-sequence model, which objective {name} cannot feed.")
        output = self.alone(self.texts[0])
        if objective.model not in (kinds := self.possible_kinds(output)):
            does, suited = _KINDS[kinds[0]]
            raise ConfigError(
                f"The model {does}, but objective {name} is for one that {_KINDS[objective.model][0]}. "
                f"Use such a model, or set objective to {suited}."
            )
        if output.values.dim() == 2:
            objective.check_outputs(output.values.shape[1])

    def possible_kinds(self, output: Output) -> list[ModelKind]:
        """The likeliest comes first. A plain module does not name its outputs, and a loop may hold its head."""
        if output.values.dim() == 2:
            if output.has_logits or is_sentence_model(self.probe.model):
                return ["classifier" if output.has_logits else "embedder"]
            return ["classifier", "embedder"]
        if self.is_transformers and not output.has_logits:
            return ["embedder"]
        predicts: ModelKind = "masked" if self.sees_ahead else "causal"
        return [predicts] if output.values.shape[2] > self.texts.max() else ["embedder", "classifier", predicts]

    def labels(self) -> None:
        """The model must not see the token that it is to predict, and its loss must pair each output with it."""
        alignment, text = self.spec.alignment, self.texts[0]
        if alignment == "none":
            return
        if self.is_transformers and getattr(self.config, "is_encoder_decoder", False) and not self.has_own_labels:
            raise ConfigError(
                "The model's encoder reads the whole text, so its decoder would be given the answer that it is to "
                "predict. Set batch.labels to none and make the targets in your loop, or use a causal language model."
            )
        first = self.alone(text)
        if first.values.dim() == 2:
            raise ConfigError(
                "The model gives one output for each row, but these batches have a label for each token. Set "
                "batch.labels to none, and take each example's label from a column that sources.keep names. For "
                "labels of whole texts, `objective: classification` does all that."
            )
        if self.sees_ahead and not self.has_own_labels:
            raise ConfigError(
                "The model sees the tokens that it is to predict, as BERT does, and these batches mask nothing. "
                "`objective: masked` does that. You may also choose the masks yourself. "
                "Set batch.labels to none and mask tokens in your loop, or store masked ids with their labels and set "
                "batch.labels to same_position. To predict the next token, use a causal language model."
            )
        shifts = self.loss_shifts(text, first.values[0])
        if shifts is not None and self.is_transformers and self.spec.ignore_index != -100:
            raise ConfigError("The model's loss leaves out only the label -100. Remove batch.ignore_index.")
        if alignment == "same_position" and shifts:
            raise ConfigError(
                "The model's loss shifts labels by one place, and batch.labels same_position is for a loss that does "
                "not. Set batch.labels to next_token."
            )
        if alignment == "shifted" and shifts:
            raise ConfigError(
                "The model's loss would shift these labels a second time. Set batch.labels to next_token."
            )
        if (alignment == "next_token" and shifts is False) or (
            alignment == "same_position" and not self.has_own_labels
        ):
            remedy = "shifted" if shifts is False else "next_token, or to shifted if your loss does not shift them"
            raise ConfigError(
                f"Each token would be its own label, so the model would learn to copy. Set batch.labels to {remedy}."
            )

    def documents(self) -> None:
        """A packed document's outputs must not depend on the document before it."""
        if self.spec.layout != "packed":
            return
        a, b, c, d = self.texts
        is_shared = shares_lines(self.metadata)
        spec = replace(self.spec, width=self.spec.width and (1 + is_shared) * self.length)
        try:
            if not is_shared:
                self.probe.run(self.probe.batch([[a]], spec))
                return
            # Both batches hold the same tokens, so each of a model's experts gets as many, and rounds them alike.
            one, other = (
                self.probe.run(self.probe.batch(rows, spec)).values for rows in ([[a, b], [c, d]], [[c, b], [a, d]])
            )
        except ProbeError as error:
            if isinstance(error.__cause__, TypeError) and not self.is_transformers:
                raise  # The module has arguments of its own, which the training loop must be making.
            self.probe.run(self.probe.batch([[a]], self.padded))
            raise ConfigError(
                f"The model runs on padded batches, but fails on packed ones ({printable(str(error))}). "
                + advise_padding(self.metadata)
            ) from error.__cause__
        if one.dim() == 2:
            raise ConfigError(
                "The model gives one output for each row, and rows hold several documents. "
                + advise_padding(self.metadata)
            )
        if self.sees_ahead:  # If it attends to a whole line, it has seen the same tokens both times.
            other = self.probe.run(self.probe.batch([[d, b], [d, d]], spec)).values
        one, other = (values.reshape(2, 2, self.length, -1)[:, 1] for values in (one, other))
        # A short convolution reaches only a document's first tokens.
        if all(self.has_moved(before[:2], after[:2]) for before, after in zip(one, other)):
            raise ConfigError(f"The model lets packed documents see each other. {advise_padding(self.metadata)}")
        with suppress(ProbeError):
            if _change(self.alone(b).values[0], one[0]) > max(_ROUNDING, self.least_change):
                raise ConfigError(
                    f"The model's outputs for a document depend on its place in a row. {advise_padding(self.metadata)}"
                )
        self.keeps_apart = bool(one.isfinite().all())

    def positions(self) -> None:
        """The batch's positions must give what the model gives when it counts them itself, as at inference."""
        arguments = self.probe.batch([[self.texts[0]]], replace(self.spec, width=None))
        if "position_ids" not in arguments:
            return
        with suppress(ProbeError):  # A plain module may have no way to count them.
            own = self.probe.run({"input_ids": arguments["input_ids"]}).values

            def change(first: int) -> float:
                positions = arguments["position_ids"] - self.spec.first_position + first
                return _change(
                    own, self.probe.run({"input_ids": arguments["input_ids"], "position_ids": positions}).values
                )

            if (found := change(self.spec.first_position)) > self.least_change:
                for first in range(4):
                    if change(first) * _NOISE_FACTOR < found:
                        raise ConfigError(
                            f"The model counts positions from {first}, but these batches count from "
                            f"{self.spec.first_position}. Set batch.first_position to {first}."
                        )

    def padding(self) -> None:
        """A padded document's outputs must not depend on its padding."""
        if self.spec.layout != "padded":
            return
        text, other, *_ = self.texts
        if self.spec.padding_side == "right":
            if self.metadata.objective.model == "classifier":
                self.last_token(text)
            return
        if self.metadata.config.is_tight and self.metadata.config.batch.micro_size == 1 == self.metadata.lines_a_row:
            return  # A batch of one line has no padding.
        arguments = self.probe.batch([[text]], replace(self.spec, width=2 * self.length))
        if self.metadata.objective.model == "embedder":  # Its batches have no positions.
            arguments.pop("position_ids", None)
        padded = self.probe.run(arguments).values
        if "position_ids" in arguments:  # Without them, RoBERTa tells its positions from the pad ids.
            arguments["input_ids"][0, : self.length] = torch.from_numpy(other)
        refilled, alone = self.probe.run(arguments).values, self.alone(text).values
        if padded.dim() > 2:
            padded, refilled = padded[:, self.length :], refilled[:, self.length :]
        if self.has_moved(padded, refilled) or _change(alone, padded) > max(_ROUNDING, self.least_change):
            remedy = "Set batch.padding_side to right."
            if self.metadata.config.objective.type == "generation":
                remedy = "Set batch.micro_size to 1 and batch.shape to tight, so that no prompt is padded."
            raise ConfigError(f"Padding before a document changes the model's outputs. {remedy}")

    def last_token(self, text: Array) -> None:
        """A causal model with a classifier's head scores a text at its last token, which it finds by the pad id."""
        if self.is_transformers and getattr(self.config, "pad_token_id", self.spec.pad_id) != self.spec.pad_id:
            padded = self.probe.run(self.probe.batch([[text]], replace(self.spec, width=2 * self.length))).values
            if _change(self.alone(text).values, padded) > max(_ROUNDING, self.least_change):
                raise ConfigError(
                    f"The model would take padding for a part of the text. Set model.config.pad_token_id to "
                    f"{self.spec.pad_id}, with which the batches are padded."
                )

    def loss_shifts(self, text: Array, logits: torch.Tensor) -> bool | None:
        """Whether the loss pairs each output with the next place's label. None if there is no loss, or it is unclear.

        One pass has each place's favourite token as its label, and another has those labels one place later.
        """
        scores = logits.log_softmax(-1)
        favourites = (scores - scores.mean(0)).argmax(-1)
        tried = favourites, favourites.roll(1)
        try:
            losses = [self.alone(text, labels).loss for labels in tried]
        except ProbeError:
            return None
        if losses[0] is None or losses[1] is None or losses[0] == losses[1]:
            return None
        nll = torch.nn.functional.nll_loss
        unshifted = nll(scores, tried[0]) - nll(scores, tried[1])
        shifted = nll(scores[:-1], tried[0][1:]) - nll(scores[:-1], tried[1][1:])
        # A loss may have other terms, or be a sum, so only the direction of the difference is compared.
        return losses[0] > losses[1] if unshifted < 0 < shifted else None

    def alone(self, text: Array, labels: torch.Tensor | None = None) -> Output:
        return self.unpacked([text], labels)

    def unpacked(self, texts: Sequence[Array], labels: torch.Tensor | None = None) -> Output:
        """Each document in a row of its own. No label is left out, as a wrong `ignore_index` is fatal on a GPU."""
        given = {} if labels is None else {"labels": labels[None].to(self.probe.device)}
        if given and self.spec.alignment == "shifted":
            given["shift_labels"] = given["labels"]
        rows = [[text] for text in texts]
        try:
            return self.probe.run(self.probe.batch(rows, self.padded) | given)
        except ProbeError:
            if self.spec.layout == "padded" or self.is_transformers:
                raise
            # A module that was written for packed batches may take no others.
            return self.probe.run(self.probe.batch(rows, replace(self.spec, width=self.length)) | given)

    def has_moved(self, before: torch.Tensor, after: torch.Tensor) -> bool:
        return _change(before, after) > _LEAST_CHANGE and _change(before, after) > self.least_change

    @cached_property
    def sees_ahead(self) -> bool:
        """Whether outputs depend on later tokens. Rounding may look like that for one text, but not for three."""
        half, (ending, *texts) = self.length // 2, self.texts

        def opening(text: Array) -> torch.Tensor:
            return self.alone(text).values[0, :half]

        return all(self.has_moved(opening(text), opening(np.append(text[:half], ending[half:]))) for text in texts)

    @cached_property
    def least_change(self) -> float:
        """In a mixture of experts, and with some kernels, one row's rounding depends on what the other rows hold."""
        text, *others = self.texts
        try:
            first, *rest = (self.unpacked([text, other]).values[0] for other in others)
        except ProbeError:
            return _ROUNDING
        return max(_LEAST_CHANGE, *(_NOISE_FACTOR * _change(first, one) for one in rest))

    @property
    def has_own_labels(self) -> bool:
        """Whether labels are stored, and so may differ from the ids."""
        stored = all("labels" in shard.columns for shard in self.metadata.shards if not shard.is_empty)
        return (stored or self.metadata.objective.model == "masked") and self.spec.alignment == "same_position"


def _change(before: torch.Tensor, after: torch.Tensor) -> float:
    """The distance of two outputs, relative to their size. A logit that the model rules out counts as zero."""
    before, after = (values.where(values.abs() < 1e4, 0) for values in (before, after))
    return float((after - before).norm() / before.norm().clamp(min=1e-30))


def _safe_ids(model: Any, table_sizes: set[int]) -> int:
    """How many token ids the model surely takes. Tables of a few rows are for something else, such as token types."""
    with suppress(AttributeError, NotImplementedError):
        return model.get_input_embeddings().num_embeddings
    return min((size for size in table_sizes if size > 4), default=64)


def _largest_id(metadata: Metadata) -> int:
    """Some tokenizers end in special tokens that their model lacks and no batch holds, such as one for images."""
    tokenizer, largest = metadata.tokenizer, (metadata.vocab_size or 1) - 1
    if isinstance(tokenizer, HuggingFaceTokenizer):
        used = {tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id, *tokenizer.opening, *tokenizer.closing}
        template = tokenizer.chat_template or ""
        idle = {number for token, number in tokenizer.encoder.specials.items() if token not in template} - used
        while largest in idle:
            largest -= 1
    mask_id = getattr(metadata.objective, "mask_id", None) or 0
    return max(largest, metadata.pad_id, mask_id, *(shard.extreme_id or 0 for shard in metadata.shards))
