"""Stencils. A stencil is the rendering of a chat with holes in place of its texts.

It serves all chats of the same shape, so the template runs once for them all.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.chat.fragments import Fragments, cut
from raypipe.chat.holes import HOLE, LEADING, TRAILING, WHITE_SPACE, spells_hole
from raypipe.chat.reasoning import CLOSING
from raypipe.chat.records import Chat
from raypipe.chat.rendering import ChatRenderer, Rendering
from raypipe.chat.shapes import OPTIONAL_HOLES, Shape
from raypipe.chat.tools import SAMPLE_TOOL
from raypipe.chat.unknowns import UntraceableError
from raypipe.errors import SampleError
from raypipe.util.arrays import Array, offsets_of, ranges, run_of, string_array, take_rows

_MOST_KEPT, _MOST_COUNTED = 1024, 2**15
"""The most stencils that are kept, and the most shapes whose uses are counted. At either limit, all are forgotten."""
_LEAST_USES = 3
"""How often a shape must occur to get a stencil. Making one costs about as much as rendering this many chats."""
_NO_HOLE = -1


class Style(NamedTuple):
    """How a hole's value is printed."""

    strips_left: bool = False
    strips_right: bool = False
    printer: Callable[[str], str] | None = None

    def apply(self, values: pa.Array) -> pa.Array:
        values = pc.utf8_ltrim(values, WHITE_SPACE) if self.strips_left else values
        values = pc.utf8_rtrim(values, WHITE_SPACE) if self.strips_right else values
        return string_array(list(map(self.printer, values.to_pylist()))) if self.printer else values


@dataclass(frozen=True, eq=False)
class Stencil:
    """The rendering of one shape of chat, cut into fragments of which some are holes."""

    fragments: Fragments
    """The fragments of all of the chat's segments."""
    holes: list[int]
    styles: list[Style]
    """For each fragment, `holes` has the number of the value that fills it, and `styles` how that is printed."""
    excluded: str
    """A regular expression that matches the values for which the stencil would be wrong."""


class Stencils:
    """The stencils of one encoder. Threads share it with no lock, as a lost entry or count only costs time."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls, self._uses = controls, Counter[int]()
        self._hidden: dict[ChatRenderer, frozenset[str]] = {}
        self.known: dict[object, Stencil | None] = {}
        """The stencil of each shape, or None if no stencil can be made for that shape."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Stencils, (self._controls,)

    def is_wanted(self, key: object, uses: int) -> bool:
        """Counts more uses of a shape. Tells whether it has no entry in `known` yet, and is now worth one."""
        if key in self.known:
            return False
        if len(self.known) >= _MOST_KEPT or len(self._uses) >= _MOST_COUNTED:
            self.known, self._uses = {}, Counter()
        self._uses[hash(key)] += uses
        return self._uses[hash(key)] >= _LEAST_USES

    def shape(self, renderer: ChatRenderer, chat: Chat) -> Shape:
        if renderer not in self._hidden:
            hidden = {part for part in OPTIONAL_HOLES if _only_prints(renderer, part)}
            # Where the adapter turns arguments into JSON text, a hole for each value would be filled without escapes.
            self._hidden[renderer] = frozenset(hidden | {"arguments"} if renderer.adapter.needs_text else hidden)
        return Shape(chat, self._hidden[renderer], renderer.adapter.takes_text)

    def make(
        self, renderer: ChatRenderer, chat: Chat, render: Callable[[ChatRenderer, Chat], list[Rendering]]
    ) -> Stencil | None:
        """Makes a stencil from a chat with holes, which passes all the checks of a real chat. Gives None on failure."""
        from raypipe.chat.tracing import Tracer, TracingFinder  # Only chats need Jinja, which is slow to import.

        tracer = Tracer(renderer.template)
        try:
            renderings = render(
                renderer.using(tracer, renderer.finder and TracingFinder(renderer.finder, tracer)), chat
            )
        except (SampleError, UntraceableError):
            return None
        segments = [cut(str(text), spans, self._controls) or [] for text, spans, *_ in renderings]
        if not segments or not all(segments):
            return None
        holes, styles = [], []
        for text, *_ in (fragment for segment in segments for fragment in segment):
            if found := HOLE.fullmatch(text):
                printer = tracer.printers[int(found[2])] if found[2] else None
                styles.append(Style(text[0] != LEADING, text[-1] != TRAILING, printer))
            elif spells_hole(text):  # A span starts or stops within a hole.
                return None
            else:
                styles.append(Style())
            holes.append(int(found[1]) if found else _NO_HOLE)
        assumed, space = tracer.assumed, f"[{_escaped(WHITE_SPACE)}]"
        excluded = [f"^{space}*$", *map(_escaped, sorted(assumed.lacks))]
        excluded += [f"^{space}*[{_escaped(sorted(assumed.not_first))}]"] if assumed.not_first else []
        excluded += [f"[{_escaped(sorted(assumed.not_last))}]{space}*$"] if assumed.not_last else []
        excluded += [_escaped(CLOSING)] if renderer.adapter.reasoning.moves_inline else []
        excluded += [rf"<[^<>\s]*{space}*$"] if tracer.met_tags else []
        return Stencil(Fragments.of(segments), holes, styles, "|".join(excluded))


def _only_prints(renderer: ChatRenderer, part: str) -> bool:
    """Tells whether the template prints this part of a sample chat without looking into it, or leaves it out."""
    from raypipe.chat.tracing import Tracer

    adapter = renderer.adapter
    chat = Shape(Chat(adapter.sample_with_call(), [SAMPLE_TOOL], {}, 0), [part], adapter.takes_text).chat
    with suppress(UntraceableError):
        Tracer(renderer.template).attempt(adapter.adapt(chat.messages), {"tools": chat.tools})
        return True
    return False


def fill(stencils: list[Stencil | None], values: pa.Array) -> tuple[Array, Fragments] | None:
    """Fills each chat's stencil with that chat's list of values, and skips the chats that no stencil holds for.

    Gives the number of the chat that each segment came from, and the segments' fragments.
    """
    distinct = {stencil: number for number, stencil in enumerate(filter(None, dict.fromkeys(stencils)))}
    if not distinct:
        return None
    numbers = np.array([distinct[stencil] if stencil else -1 for stencil in stencils])
    flat, offsets = values.flatten(), values.offsets.to_numpy() - values.offsets[0].as_py()
    for excluded in {stencil.excluded for stencil in distinct}:
        found = run_of(offsets, np.flatnonzero(pc.match_substring_regex(flat, excluded).fill_null(False)))
        alike = [number for stencil, number in distinct.items() if stencil.excluded == excluded]
        numbers[found[np.isin(numbers[found], alike)]] = -1
    if not len(chats := np.flatnonzero(numbers >= 0)):
        return None

    def of_chats(sizes: list[int]) -> tuple[Array, Array]:
        """Gives the index of each item that the chats use, and its chat. `sizes` counts each stencil's items."""
        counts = np.array(sizes)[numbers[chats]]
        return ranges(offsets_of(np.array(sizes))[numbers[chats]], counts), chats.repeat(counts)

    texts, controls, trained, counts = zip(*(stencil.fragments for stencil in distinct))
    (chosen, owners), (segments, records) = of_chats(list(map(len, texts))), of_chats(list(map(len, counts)))
    holes, styles = np.concatenate([stencil.holes for stencil in distinct])[chosen], {Style(): 0}
    codes = np.array([styles.setdefault(style, len(styles)) for one in distinct for style in one.styles])[chosen]
    # Each fragment's text is taken from a pool: the values, the stencils' texts, and the values in each other style.
    pool, places = [flat, *texts], np.where(holes == _NO_HOLE, len(flat) + chosen, offsets[owners] + holes)
    for style, code in list(styles.items())[1:]:
        styled = np.flatnonzero(codes == code)
        printed, places[styled] = take_rows(flat, places[styled]), sum(map(len, pool)) + np.arange(len(styled))
        pool.append(style.apply(printed))
    controls, trained, counts = map(np.concatenate, (controls, trained, counts))
    return records, Fragments(
        take_rows(pa.concat_arrays(pool), places), controls[chosen], trained[chosen], counts[segments]
    )


def _escaped(characters: Iterable[str]) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in characters)
