"""The section on objectives: each from raw text to batches, beside `datasets` with the usual collator."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from benchmarks import writers
from benchmarks.contest import Contest
from benchmarks.data import Data
from benchmarks.entrants import ENTRANTS
from benchmarks.process import named
from benchmarks.shape import OBJECTIVE_ROWS, OBJECTIVE_SHAPES

OBJECTIVE_WORKS = {
    "masked": "Masked documents, BERT",
    "classification": "Labelled pairs of 200 bytes a text, BERT",
    "contrastive": "Queries of 60 bytes with passages of 600, MiniLM",
    "generation": "Prompts from chats of four turns of 300 bytes, SmolLM2",
}
_SAMPLES = {"our_objectives.batches": 2, "collators.batches": 16}
"""Of how many documents each contender gets one."""


def objectives(data: Data) -> Iterator[Contest]:
    for objective, work in OBJECTIVE_WORKS.items():
        contenders = []
        for loader, every in _SAMPLES.items():
            files = data.made_of_text(f"{objective}-{every}", every, partial(_make, objective))
            measure = named(
                "probes.passes.speed", named(f"loaders.{loader}", files.folder, objective), files.num_tokens
            )
            contenders.append(ENTRANTS[loader].enter(measure, files.folder, "", None))
        title = f"{work}, in batches of {OBJECTIVE_ROWS} rows of up to {OBJECTIVE_SHAPES[objective][1]} tokens"
        yield Contest(f"objective-{objective}", title, contenders)


def _make(objective: str, texts: list[str]) -> tuple[pa.Table, int]:
    """Gives the records, and their tokens as transformers counts them."""
    from benchmarks.loaders.collators import encode, load_tokenizer

    tokenizer = load_tokenizer(objective)
    # A special token that is typed in a text is text to raypipe but not to transformers, so there is none.
    for token in tokenizer.get_added_vocab():
        texts = [text.replace(token, " ") for text in texts]
    table = pa.table(_COLUMNS[objective]([text for text in texts if text.strip()]))
    parts = (encode(objective, tokenizer, batch.to_pydict()) for batch in table.to_batches(256))
    return table, sum(len(ids) for part in parts for key, its in part.items() if "input_ids" in key for ids in its)


def _pairs(texts: list[str], first_bytes: int, second_bytes: int) -> list[list[str]]:
    data, size = "\n".join(texts).encode(), first_bytes + second_bytes
    cuts = ((data[at : at + first_bytes], data[at + first_bytes : at + size]) for at in range(0, len(data), size))
    pairs = ([part.decode(errors="ignore").strip() for part in cut] for cut in cuts)
    return [
        list(column) for column in zip(*(pair for pair in pairs if all(any(map(str.isalnum, its)) for its in pair)))
    ]


def _labelled(texts: list[str]) -> dict[str, list[Any]]:
    firsts, seconds = _pairs(texts, 200, 200)
    return {"text": firsts, "text_pair": seconds, "label": [number % 3 for number in range(len(firsts))]}


_COLUMNS: dict[str, Callable[[list[str]], dict[str, list[Any]]]] = {
    "masked": lambda texts: {"text": texts},
    "classification": _labelled,
    "contrastive": lambda texts: dict(zip(("query", "positive"), _pairs(texts, 60, 600))),
    "generation": lambda texts: {"messages": list(writers.conversations(texts, 2, 300))},
}
