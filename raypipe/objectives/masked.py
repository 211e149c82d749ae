"""The masked objective: the model restores tokens that were hidden from it, as BERT does."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from raypipe.config import Config, Overlong
from raypipe.errors import ConfigError
from raypipe.formats.tables.id_lists import OPENS
from raypipe.objectives.base import unsuited
from raypipe.objectives.causal import Causal
from raypipe.objectives.encoders import RecordEncoder
from raypipe.pack.fitting import split_packed, truncate
from raypipe.plan.permutation import scramble
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array, id_dtype, ramps, ranges
from raypipe.util.documents import NO_TARGET, Documents, gather_columns, take_columns

_HASHED_AT_ONCE = 2**15
"""The hashes of so many tokens stay in the processor's cache."""


@dataclass(frozen=True, eq=False)
class Masked(Causal):
    rate: float = 0.0
    mask_id: int | None = None
    vocab_size: int = 0
    specials: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The sorted ids that are never chosen, and never drawn as a random token."""
    opening: Sequence[int] = ()
    closing: Sequence[int] = ()

    model = "masked"
    is_seeded = True

    @classmethod
    def of(cls, config: Config, sources: Sequence[Source], tokenizer: Tokenizer | None) -> Self:
        if not (tokenizer and config.tokenizer):
            return cls()
        mask_id = config.objective.mask_id
        opening, closing = tokenizer.affixes(tokenizer.adds_bos(config.tokenizer.add_bos), config.tokenizer.add_eos)
        ids = {tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id, tokenizer.unk_id, config.batch.pad_id}
        ids.update(opening, closing, *([source.config.bos_id, source.config.eos_id] for source in sources))
        if isinstance(tokenizer, HuggingFaceTokenizer):
            ids.update(tokenizer.encoder.specials.values())
            mask_id = tokenizer.mask_id if mask_id is None else mask_id
        specials = np.array(sorted(one for one in {*ids, mask_id} if one is not None and one < len(tokenizer)), int)
        return cls(config.objective.rate, mask_id, len(tokenizer), specials, opening, closing)

    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        if source.kind not in ("text", "tokens", "chunks"):
            raise unsuited(source, "masked", "text or ids. Name a column of text, as in `text: content`")
        return super().choose_encoder(source, tokenizer)

    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        source, frame = encoder.source, len(self.opening) + len(self.closing)
        faults = {
            "a tokenizer, which tells the mask token and the vocabulary. Set tokenizer.path": not encoder.tokenizer,
            "a mask token, and the tokenizer names none. Set objective.mask_id": self.mask_id is None,
            f"objective.mask_id to be in the vocabulary of {self.vocab_size}": (self.mask_id or 0) >= self.vocab_size,
            "whole parts of documents, which packing.strategy concat would cut. Use best_fit": (
                config.strategy == "concat"
            ),
            f"a packing.seq_len over {frame}, which the tokenizer's own tokens take": min(config.packing.lengths)
            <= frame,
            (
                f"ids without labels or loss masks, and source {source.name!r} has some. Drop them with a transform. "
                "For ids that are masked already, remove the objective and set batch.labels to same_position"
            ): (source.output or source.catalog.example).has_labels,
        }
        for need in filter(faults.get, faults):
            raise ConfigError(f"objective masked needs {need}.")

    def perturb(self, documents: Documents, seeds: Array) -> Documents:
        """Of the chosen tokens, 80% become the mask token, 10% become a random one, and 10% stay."""
        tokens = documents.tokens.astype(np.promote_types(documents.tokens.dtype, id_dtype(self.vocab_size - 1)))
        labels = np.full(len(tokens), NO_TARGET, np.int32)
        is_ordinary = np.ones(self.vocab_size, bool)
        is_ordinary[self.specials] = False
        ordinary, firsts = np.flatnonzero(is_ordinary), (seeds >> np.uint64(2)).astype(np.int64)
        for some in filter(len, np.array_split(np.arange(len(documents)), len(tokens) // _HASHED_AT_ONCE + 1)):
            start, hashes = documents.offsets[some[0]], scramble(ranges(firsts[some], documents.lengths[some]), 0)
            chosen = np.flatnonzero(hashes <= np.uint64(int(self.rate * 2**64) - (self.rate == 1)))
            chosen = chosen[is_ordinary[tokens[start + chosen]]]
            drawn, tenths = np.divmod(scramble(hashes[chosen], 0), np.uint64(10))
            labels[start + chosen] = tokens[start + chosen]
            tokens[start + chosen[tenths < 8]] = self.mask_id
            tokens[start + chosen[tenths == 8]] = ordinary[drawn[tenths == 8] % np.uint64(len(ordinary))]
        return documents.with_token_columns(input_ids=tokens, labels=labels)

    def examples(self, documents: Documents, encoder: RecordEncoder) -> Documents:
        """The marks of stored packing are dropped once they are used, because `arrange` puts tokens before them."""
        parts = split_packed(documents)
        return replace(parts, token_columns={name: its for name, its in parts.token_columns.items() if name != OPENS})

    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        return truncate(examples, seq_len, len(self.closing))

    def arrange(self, examples: Documents, seq_len: int) -> Documents:
        """Splits what is too long for a row into parts that each have the opening and the closing tokens."""
        if not (is_long := examples.lengths > seq_len).any():
            return examples
        starts, stops, long = examples.offsets[:-1].copy(), examples.offsets[1:].copy(), np.flatnonzero(is_long)
        starts[long] += _length_if_at(examples.tokens, starts[long], self.opening)
        stops[long] -= _length_if_at(examples.tokens, stops[long] - len(self.closing), self.closing)
        room = np.where(is_long, seq_len - len(self.opening) - len(self.closing), seq_len)
        counts = -(-(stops - starts) // room)
        parents = np.arange(len(examples)).repeat(counts)
        skips, is_framed = ramps(counts) * room[parents], is_long[parents]
        inner = np.minimum((stops - starts)[parents] - skips, room[parents])

        # Each part is three runs of the columns, to whose ends the opening and the closing tokens are appended.
        frame, end = np.array([*self.opening, *self.closing]), np.full(len(parents), len(examples.tokens))
        runs = np.column_stack([end, starts[parents] + skips, end + len(self.opening)])
        lengths = np.column_stack([is_framed * len(self.opening), inner, is_framed * len(self.closing)])
        extended = {}
        for name, column in examples.token_columns.items():
            added = {"input_ids": frame, "labels": NO_TARGET}.get(name, 0)
            extended[name] = np.concatenate([column, np.full((len(frame), *column.shape[1:]), added, column.dtype)])
        columns = take_columns(examples.segment_columns, parents)
        columns["offset"] = examples.segment_column("offset")[parents] + skips
        tokens = gather_columns(extended, runs.ravel(), lengths.ravel())
        return Documents(lengths.sum(axis=1), tokens, columns, examples.report)


def _length_if_at(tokens: Array, places: Array, wanted: Sequence[int]) -> Array:
    """Gives the length of the wanted ids for each place at which they stand, and 0 for the others."""
    return len(wanted) * (tokens[places[:, None] + np.arange(len(wanted))] == wanted).all(axis=1)
