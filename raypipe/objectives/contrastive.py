"""The contrastive objective: texts that belong together, such as a query, its answer and some wrong answers.

Until its batch is built, an example is one segment that holds its texts end to end, however many it has.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raypipe.config import Config, Overlong
from raypipe.config.section import brief
from raypipe.errors import ConfigError, SampleError
from raypipe.formats.tables.roles import TEXT_LIST, text_roles
from raypipe.objectives.base import LaidOut, Objective, check_whole_examples, unsuited
from raypipe.objectives.encoders import Inputs, RecordEncoder
from raypipe.pack.block import Block
from raypipe.pack.fitting import without_spans
from raypipe.pack.strategies import stable_order
from raypipe.plan.permutation import scramble
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer, to_strings
from raypipe.util.arrays import Array, offsets_of, offsets_of_equal, ramps, run_of
from raypipe.util.documents import Columns, Documents, gather_columns, take_columns

TEXT_ID, COLUMN, EXAMPLE = "text_id", "column", "example"
"""Segment columns of a batch: a hash of each text's tokens, the place of its column in the source's `texts`, and a
number that the texts of one example share."""
_OPENS_TEXT = "opens_text"
"""A token column. At the first token of each text it has the place of the text's column plus 1, and elsewhere 0."""
_LONGEST_LIST = 2**10
_SPAN, _SLACK, _ROUNDS = 2**32, 8, 16
"""Samples are spread over `_SPAN` places. Those that share a text are drawn anew, for up to `_ROUNDS` rounds, while
they lie `_SLACK` times closer than an even spread would put them."""


@dataclass(frozen=True, eq=False)
class Contrastive(Objective):
    names: Sequence[Sequence[str]] = ()
    """The columns of each source."""
    has_lists: bool = False
    is_tight: bool = True
    pads_left: bool = False
    pad_id: int | None = None

    model = "embedder"
    holds = "the several texts of contrastive examples"

    @classmethod
    def of(cls, config: Config, sources: Sequence[Source], tokenizer: Tokenizer | None) -> Self:
        return cls(
            [source.config.texts or () for source in sources],
            any(source.kind == "text_lists" for source in sources),
            config.is_tight,
            config.batch.padding_side == "left",
            tokenizer.eos_id if tokenizer else None,
        )

    @property
    def most_lines(self) -> int:
        return max(map(len, self.names)) + self.has_lists * _LONGEST_LIST

    @property
    def takes_blank_lines(self) -> bool:
        return False

    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        if source.kind not in ("texts", "text_lists"):
            raise unsuited(source, "contrastive", "a table with the columns that `texts` names")
        return RelatedTexts

    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        assert isinstance(encoder, Inputs)
        check_whole_examples(self, config, encoder, overlong)
        encoder.check_room(config, texts=1)
        if encoder.source.config.keep_per_token:
            raise ConfigError("One list cannot serve all the texts of a contrastive example. Remove keep_per_token.")
        if config.batch.shape == "static" and (self.has_lists or len(set(self.names)) > 1):
            raise ConfigError(
                "batch.shape static needs the same `texts` in all sources, and no lists. Set it to fixed."
            )
        if len(set(self.names)) > 1 and not config.is_mixture:
            raise ConfigError(
                "Sources without weights share their steps, so they need the same `texts`. Give each a weight, and "
                "each step will come from one of them."
            )

    def widths(self, examples: Documents, is_padded: bool) -> Array:
        starts, lengths = _locate_texts(examples)
        return np.maximum.reduceat(lengths, starts.searchsorted(examples.offsets[:-1])) if len(starts) else lengths

    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        (starts, lengths), template = _locate_texts(examples), encoder.inputs.template(1)
        kept = np.minimum(lengths, seq_len)[:, None]
        skips = template.places[0] + (not encoder.inputs.cuts_left) * (kept - template.size)
        marks = examples.token_columns[_OPENS_TEXT][starts]
        texts = Documents(lengths, {"input_ids": examples.tokens}, report=examples.report)
        texts = without_spans(texts, skips, lengths[:, None] - kept)
        cut = _join_texts(texts, marks, starts.searchsorted(examples.offsets))
        return replace(cut, segment_columns=examples.segment_columns)

    def arrange(self, examples: Documents, seq_len: int) -> Documents:
        """Samples that share a text swap keys with others, so that they lie far apart in their window."""
        if not len(examples):
            return examples
        keys, (starts, lengths) = examples.segment_columns["key"], _locate_texts(examples)
        ranks = np.argsort(by_key := stable_order(keys))
        order = _spread(ranks[run_of(examples.offsets, starts)], _hash_texts(examples.tokens, lengths), len(keys))
        return examples.with_segment_columns(key=keys[by_key][np.argsort(order)][ranks])

    def as_lines(self, block: Block, batch_offsets: Array) -> tuple[Block, Array]:
        """Each text becomes a line. Each batch has the lines of its first column first, then those of the second."""
        examples = Documents(block.lengths, gather_columns(block.token_columns, block.starts, block.lengths))
        starts, lengths = _locate_texts(examples)
        owners, places = run_of(examples.offsets, starts), examples.token_column(_OPENS_TEXT)[starts].astype(int) - 1
        columns = take_columns(block.segment_columns, owners)
        columns |= {COLUMN: places, EXAMPLE: owners, TEXT_ID: _hash_texts(examples.tokens, lengths).view(np.int64)}
        lines = Block({"input_ids": examples.tokens}, starts, lengths, columns, np.arange(len(starts) + 1))
        return lines.take(np.lexsort([places, run_of(batch_offsets, owners)])), owners.searchsorted(batch_offsets)

    def arguments(self, batch: LaidOut) -> dict[str, Any]:
        """A filler shows the model its one line in every column."""
        names, places, arguments = self.names[batch.source], batch.columns[COLUMN][batch.segments], {}
        bounds = places.searchsorted(np.arange(len(names) + 1)).tolist()
        for name, first, stop in zip(names, bounds, bounds[1:]):
            if tokens := batch.line_tokens[lines := slice(first, stop) if len(places) else slice(None)]:
                width = max(1, *tokens) if self.is_tight else batch.inputs["input_ids"].shape[1]
                part = lines, slice(-width, None) if self.pads_left else slice(width)
                arguments[f"{name}_input_ids"] = batch.inputs["input_ids"][part].contiguous()
                arguments[f"{name}_attention_mask"] = batch.inputs["attention_mask"][part].long().contiguous()
        return arguments

    def count_examples(self, columns: Columns, segments: slice) -> int:
        return int((columns[COLUMN][segments] == 0).sum())


class RelatedTexts(Inputs):
    def encode(self, batch: pa.RecordBatch) -> Documents:
        """A record is empty if a text is missing from its first two columns, or from any that is no list."""
        parts, owners, marks, is_whole = [], [], [], np.ones(len(batch), bool)
        for mark, role in enumerate(text_roles(self.source.config, self.source.kind == "text_lists"), 1):
            texts, records = self._flatten(batch[role]) if role == TEXT_LIST else (batch[role], np.arange(len(batch)))
            try:
                parts.append(self.inputs.template(1).fill([self.inputs.encode_plain(texts)]))
            except SampleError as error:
                raise SampleError(records[error.index], error.reason) from None
            if role != TEXT_LIST or mark == 2:
                is_whole &= np.bincount(records, parts[-1].lengths, len(batch)) > 0
            owners.append(records)
            marks.append(np.full(len(records), mark, np.uint8))
        joined, owner = Documents.join([Documents.of(its.tokens, its.lengths) for its in parts]), np.concatenate(owners)
        kept = np.flatnonzero(is_whole[owner] & (joined.lengths > 0))
        kept = kept[stable_order(owner[kept])]
        return _join_texts(
            joined.take(kept), np.concatenate(marks)[kept], owner[kept].searchsorted(range(len(batch) + 1))
        )

    def _flatten(self, column: pa.Array) -> tuple[pa.Array, Array]:
        """Gives the texts in a column of lists, and the record of each."""
        texts, counts, name = list[str](), [], (self.source.config.texts or ())[-1]
        for index, stored in enumerate(column.to_pylist()):
            value = json.loads(stored or "[]")
            own = [text for text in (value if isinstance(value, list) else [value]) if text is not None]
            if len(own) > _LONGEST_LIST or not all(isinstance(text, str) for text in own):
                raise SampleError(
                    index, f"has {brief(value)} under {name!r}, which is no list of at most {_LONGEST_LIST:,} texts."
                )
            texts += own
            counts.append(len(own))
        records = np.arange(len(counts)).repeat(counts)
        try:
            return to_strings(texts), records
        except SampleError as error:
            raise SampleError(records[error.index], error.reason) from None


def _locate_texts(examples: Documents) -> tuple[Array, Array]:
    """Gives the start and the length of every text."""
    starts = np.flatnonzero(examples.token_column(_OPENS_TEXT))
    return starts, np.diff(starts, append=len(examples.tokens))


def _join_texts(texts: Documents, marks: Array, bounds: Array) -> Documents:
    """Makes an example of the texts between each two bounds."""
    opens = np.zeros(len(texts.tokens), np.uint8)
    opens[texts.offsets[:-1]] = marks
    return replace(texts, lengths=np.diff(texts.offsets[bounds])).with_token_columns(**{_OPENS_TEXT: opens})


def _hash_texts(tokens: Array, lengths: Array) -> Array:
    """Gives 64 bits for each text: the sum of its tokens, each times a hash of its place."""
    if not len(lengths):
        return np.zeros(0, np.uint64)
    terms = scramble(np.arange(lengths.max()), 1)[ramps(lengths)]
    terms *= tokens.astype(np.uint32) + np.uint32(1)
    return np.add.reduceat(terms, offsets_of(lengths)[:-1])


def _spread(owners: Array, hashes: Array, count: int) -> Array:
    """Gives a new order of the samples 0 to `count`, given the sample and the hash of every text."""
    order = np.lexsort([owners, hashes])
    order = order[(np.diff(hashes[order], prepend=~hashes[order[:1]]) != 0) | (np.diff(owners[order], prepend=-1) != 0)]
    sizes = np.diff(offsets_of_equal(hashes[order]))
    owners, sizes = owners[order][(sizes > 1).repeat(sizes)], sizes[sizes > 1]
    groups, places = np.arange(len(sizes)).repeat(sizes), np.arange(count) * _SPAN // count

    def draw(samples: Array, key: int) -> Array:
        return (scramble(samples, key) % np.uint64(_SPAN)).astype(np.int64)

    # Each sample takes its place in an even spread of the largest group that it belongs to.
    even = (ramps(sizes) * _SPAN + draw(owners[offsets_of(sizes)[:-1]], 0)[groups]) // sizes[groups]
    by_size = stable_order(-sizes[groups])
    samples, firsts = np.unique(owners[by_size], return_index=True)
    places[samples] = even[by_size[firsts]]
    least = (_SPAN // (_SLACK * sizes[groups]))[1:] * (np.diff(groups) == 0)
    for key in range(1, _ROUNDS + 1):
        lined_up = owners[np.lexsort([places[owners], groups])]
        if not len(close := lined_up[1:][np.abs(np.diff(places[lined_up])) < least]):
            break
        places[close] = draw(close, key)
    return stable_order(places)
