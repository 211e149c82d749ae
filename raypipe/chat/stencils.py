"""Plain chats without running the template: it is run once for each outline, and the contents are filled in."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.chat.fragments import Fragments, cut
from raypipe.chat.reasoning import CLOSING
from raypipe.chat.records import Record, depends_on_contents
from raypipe.chat.rendering import Rendering
from raypipe.chat.template import HOLE, WHITE_SPACE, hole
from raypipe.errors import SampleError
from raypipe.formats.tables.outlines import CONTENTS, OUTLINE, with_messages
from raypipe.util.arrays import offsets_of, ranges, to_arrow, to_numpy

_MOST_KEPT = 1024
_LEAST_USES = 3
"""In one batch. Making a stencil costs about as much as rendering so many chats."""
_NO_HOLE = -1


Render = Callable[[Record], list[Rendering]]


@dataclass(frozen=True, eq=False)
class Stencil:
    fragments: Fragments
    holes: np.ndarray
    """Each fragment's line has the number of the message that fills it, and whether that content is stripped."""
    excluded: str
    """A regular expression for the contents that it does not hold for."""
    has_reference: bool
    """Whether the last message was taken off, to leave a prompt."""


class Stencils:
    def __init__(self) -> None:
        self._known: dict[object, Stencil | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def find(
        self, batch: pa.RecordBatch, controls: Mapping[str, int], settings: object, render: Render
    ) -> list[Stencil | None]:
        """Gives each record the stencil that is sure to hold for it. `settings` is all else that `render` uses."""
        columns = {name: batch[name] for name in batch.column_names if batch[name].null_count < len(batch)}
        if OUTLINE not in columns:
            return [None] * len(batch)
        contents = columns.pop(CONTENTS)
        rows, by_row = list(zip(*(column.to_pylist() for column in columns.values()))), {}
        for row, uses in Counter(rows).items():
            record, known = dict(zip(columns, row)), self._known
            if (key := (settings, *record.items())) not in known and record[OUTLINE] and uses >= _LEAST_USES:
                if len(known) >= _MOST_KEPT:
                    known = self._known = {}
                known[key] = self._make(record, controls, render)
            by_row[row] = known.get(key)
        stencils = [by_row[row] for row in rows]
        for excluded in {stencil.excluded for stencil in by_row.values() if stencil}:
            found = pc.indices_nonzero(pc.match_substring_regex(contents.flatten(), excluded))
            offsets = to_numpy(contents.offsets)
            for index in np.unique(offsets.searchsorted(offsets[0] + to_numpy(found).astype(int), "right") - 1):
                if (stencil := stencils[index]) and stencil.excluded == excluded:
                    stencils[index] = None
        return stencils

    def _make(self, record: Mapping[str, Any], controls: Mapping[str, int], render: Render) -> Stencil | None:
        """Makes a stencil by rendering the record as any other is rendered, with holes in place of its contents."""
        turns = json.loads(record[OUTLINE])
        if depends_on_contents(turns, record) or any(HOLE.search(text or "") for text in record.values()):
            return None
        try:
            renderings = render(with_messages({**record, CONTENTS: list(map(hole, range(len(turns))))}))
        except SampleError:
            return None
        if not renderings:
            return None
        text, spans, messages, variables, renderer, is_prompt, reference = renderings[0]
        trace, fragments = renderer.template.trace(messages, variables, is_prompt), cut(text, spans, controls)
        if len(renderings) > 1 or not trace or trace.text != text or not fragments:
            return None
        if spans and renderer.finder and not renderer.finder.holds_for_any_contents(messages, variables, text):
            return None
        places = [place for place, fragment in enumerate(fragments) if HOLE.fullmatch(fragment[0])]
        if [fragments[place][0] for place in places] != [hole(number) for number, _ in trace.holes]:
            return None
        holes = np.full((len(fragments), 2), _NO_HOLE)
        holes[places] = np.reshape(trace.holes, (-1, 2))
        excluded = [f"^[{_escaped(WHITE_SPACE)}]*$", *map(_escaped, sorted(trace.lacks))]
        excluded += [f"^[{_escaped(sorted(trace.not_first))}]"] if trace.not_first else []
        excluded += [f"[{_escaped(sorted(trace.not_last))}]$"] if trace.not_last else []
        excluded += [_escaped(CLOSING)] if renderer.adapter.reasoning.moves_inline else []
        return Stencil(Fragments.of([fragments]), holes, "|".join(excluded), reference is not None)


def fill(stencils: list[Stencil | None], contents: pa.Array) -> Fragments:
    """A chat without a stencil is left empty."""
    distinct = {stencil: number for number, stencil in enumerate(filter(None, dict.fromkeys(stencils)), 1)}
    numbers = np.array([distinct[stencil] if stencil else 0 for stencil in stencils])
    texts, controls, trained, sizes = zip(*(stencil.fragments for stencil in distinct))
    sizes = np.concatenate([[0], *sizes])
    chosen = ranges(offsets_of(sizes)[numbers], counts := sizes[numbers])
    holes, is_stripped = np.concatenate([stencil.holes for stencil in distinct]).T
    pool, offsets = [*texts, flat := contents.flatten()], to_numpy(contents.offsets)
    if (is_stripped == 1).any():
        pool.append(pc.utf8_trim(flat, WHITE_SPACE))
    # Where each fragment's text is in the pool, for a chat whose contents are the first there.
    places = np.where(holes == _NO_HOLE, np.arange(len(holes)), len(holes) + holes + is_stripped * len(flat))
    places = places[chosen] + (holes != _NO_HOLE)[chosen] * (offsets[:-1] - offsets[0]).repeat(counts)
    filled = pa.concat_arrays(pool).take(to_arrow(places))
    return Fragments(filled, np.concatenate(controls)[chosen], np.concatenate(trained)[chosen], counts)


def _escaped(characters: Iterable[str]) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in characters)
