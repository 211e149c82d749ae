"""The objective of preference pairs. An example has a chosen side and a rejected one, each a prompt and its reply."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from raypipe.chat.encoder import RECORD_INDEX
from raypipe.chat.pairs import NO_PROMPT
from raypipe.chat.records import TELLING_LENGTH, plain_prompts
from raypipe.chat.unusable import naming_sample, refuse_unless_ignored
from raypipe.config import Config, Overlong
from raypipe.errors import ConfigError, DoubtError
from raypipe.formats.tables.roles import PAIR_COLUMNS
from raypipe.objectives.causal import Causal
from raypipe.objectives.encoders import PLAIN_KINDS, Chats, Completions, RecordEncoder
from raypipe.pack.block import Block
from raypipe.pack.sides import SIDE_LENGTHS, join_sides, locate_sides, sides_as_rows
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer, to_strings
from raypipe.util.arrays import Array, gather, offsets_of, ranges, string_bytes
from raypipe.util.documents import NO_TARGET, Documents, gather_columns


class Preference(Causal):
    """The batch holds the same keys as a causal one, and `Batch.pairs` tells which segments belong together."""

    holds = "preference pairs"
    sides = 2

    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        return TextPairs if source.kind in PLAIN_KINDS and not source.config.chat else ChatPairs

    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        held = f"Source {encoder.source.name!r} holds preference pairs"
        if config.strategy == "concat":
            raise ConfigError(f"{held}, which packing.strategy concat would cut between rows. Use best_fit.")
        if overlong == "split":
            raise ConfigError(f"{held}, which cannot be split. Set overlong to drop, truncate or error.")
        if encoder.source.config.keep_per_token:
            raise ConfigError(f"{held}, and one list cannot serve both sides. Remove keep_per_token.")

    def examples(self, documents: Documents, encoder: RecordEncoder) -> Documents:
        return _without_equal(documents)

    def widths(self, examples: Documents, is_padded: bool) -> Array:
        """In a padded batch, each side has a line to itself."""
        return locate_sides(examples, 2)[1].max(axis=1) if is_padded else examples.lengths

    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        """Sides that share a row may each take half of it, and whatever the other leaves."""
        starts, lengths = locate_sides(examples, 2)
        kept = np.minimum(lengths, seq_len if is_padded else np.maximum(seq_len // 2, seq_len - lengths[:, ::-1]))
        columns = gather_columns(examples.token_columns, starts.ravel(), kept.ravel())
        cut = replace(examples, lengths=kept.sum(axis=1), token_columns=columns)
        return cut.with_segment_columns(**{SIDE_LENGTHS: kept}).counting(truncated_tokens=int((lengths - kept).sum()))

    def trainable(self, examples: Documents, encoder: RecordEncoder) -> Documents:
        """Each side needs a target after its first token. Truncation may also have taken all in which they differ."""
        starts, lengths = locate_sides(examples, 2)
        trained = np.flatnonzero(examples.token_column("labels") != NO_TARGET)
        has_target = trained.searchsorted(starts + lengths) > trained.searchsorted(starts + 1)
        return _without_equal(examples.without(~(has_target[:, 0] & has_target[:, 1]), "no_target"))

    def as_lines(self, block: Block, batch_offsets: Array) -> tuple[Block, Array]:
        return sides_as_rows(block, batch_offsets, 2), 2 * batch_offsets


class TextPairs(Completions):
    def encode(self, batch: pa.RecordBatch) -> Documents:
        """Text shows no turns, so where there is no prompt, the tokens that open both sides stand for it."""
        batch, config = self._columns(batch), self.source.config
        prompts = plain_prompts(batch, config)
        pairs = join_sides([self._texts.encode_completions(prompts, side) for side in _without_repeated_prompt(batch)])
        bare = np.flatnonzero(np.diff(string_bytes(prompts.fill_null(""))[1]) == 0)
        starts, lengths = (each[bare] for each in locate_sides(pairs, 2))
        common = _common_lengths(pairs.tokens, starts, lengths)
        # Both sides may start with BOS, so one shared token is not a shared prompt.
        for index in bare[(common <= 1) & (lengths.min(axis=1) > 0)][:1].tolist():
            with naming_sample(index):
                refuse_unless_ignored(config, NO_PROMPT, "prompt")
        if config.train_on == "all" or not len(bare):
            return pairs
        labels = pairs.token_columns["labels"].copy()  # Arrow's memory is read-only.
        labels[ranges(starts.ravel(), common.repeat(2))] = NO_TARGET
        return pairs.with_token_columns(labels=labels)


class ChatPairs(Chats):
    def encode(self, batch: pa.RecordBatch) -> Documents:
        assert self.chat
        sides = self.chat.encode(self._columns(batch), self.source.config, "pair")
        for index in np.flatnonzero(np.bincount(sides.segment_columns[RECORD_INDEX]) > 2)[:1]:
            raise DoubtError(
                index,
                "is a pair with several replies in one side, and the chat template strips the earlier reasoning.",
                ignore=["reasoning"],
            )
        return join_sides([sides.take(np.arange(first, len(sides), 2)) for first in range(2)])


def _without_repeated_prompt(batch: pa.RecordBatch) -> list[pa.Array]:
    """Gives the two sides. Where both start with the prompt, they are whole texts, and it is needed only once."""
    prompts, *sides = (batch[name].fill_null("").to_pylist() for name in ("prompt", *PAIR_COLUMNS))
    skips = [
        len(prompt) * (len(prompt) >= TELLING_LENGTH and chosen.startswith(prompt) and rejected.startswith(prompt))
        for prompt, chosen, rejected in zip(prompts, *sides)
    ]
    if not any(skips):
        return [batch[name] for name in PAIR_COLUMNS]
    return [to_strings([text[skip:] for text, skip in zip(side, skips)]) for side in sides]


def _without_equal(pairs: Documents) -> Documents:
    starts, lengths = locate_sides(pairs, 2)
    is_equal = lengths[:, 0] == lengths[:, 1]
    is_equal[is_equal] = _common_lengths(pairs.tokens, starts[is_equal], lengths[is_equal]) == lengths[is_equal, 0]
    return pairs.without(is_equal, "equal_pair")


def _common_lengths(tokens: Array, starts: Array, lengths: Array) -> Array:
    """Gives the number of opening tokens that the two sides of each pair share."""
    offsets = offsets_of(shorter := lengths.min(axis=1))
    differs = gather(tokens, starts[:, 0], shorter) != gather(tokens, starts[:, 1], shorter)
    places = np.append(np.flatnonzero(differs), offsets[-1])
    return np.minimum(places[places.searchsorted(offsets[:-1])] - offsets[:-1], shorter)
