"""`raypipe show`: a step as text, taken from the batches of a real loader."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby, islice
from typing import TYPE_CHECKING, Any

from raypipe.cli.decoding import Decoder
from raypipe.config import Alignment, Config
from raypipe.errors import StateError
from raypipe.pipeline import Pipeline

if TYPE_CHECKING:
    from raypipe.batch.batch import Batch
    from raypipe.loader.loader import Loader


@dataclass(frozen=True)
class Run:
    """Neighbouring tokens that are all targets, or all not."""

    trained: bool
    length: int
    text: str
    tokens: list[str] | None = None
    """The text of each token, on request. A character of several tokens is given to the last of them."""


@dataclass(frozen=True)
class ShownSegment:
    source: str | None
    file: str | None
    record: int
    offset: int
    length: int
    runs: list[Run]
    target_text: str | None
    """The decoded labels, where the data gives some that differ from its tokens."""
    following_text: str | None
    """The token after the segment, if labels are shifted and that is its last target."""
    input_ids: list[int]
    labels: list[int] | None
    """The ids and the labels are as the batch has them."""
    side: str | None
    """`chosen` or `rejected` in a preference pair, and the text's column in a contrastive example."""
    label: float | None = None
    """The label of the whole example, in a classification."""
    reference: object = None
    """The reply that was taken off a prompt."""
    original_text: str | None = None
    """The text before it was masked."""


@dataclass(frozen=True)
class Row:
    segments: list[ShownSegment]


@dataclass(frozen=True)
class ShownStep:
    step: int
    epoch: int
    rank: int
    world_size: int
    num_rows: int
    """The rows of this rank. With a limit, `rows` has only the first of them."""
    tokens: int
    supervised_tokens: int
    rows: list[Row]
    objective: str


class _ShownPipeline(Pipeline):
    def _check_device(self, device: Any) -> Any:
        """Its batches hold NumPy arrays where the objective allows that, as torch takes seconds to import."""
        needs_torch = self.config.objective.type in ("classification", "contrastive", "generation")
        return super()._check_device(device) if needs_torch else None


def row_by_row(config: Config) -> Pipeline:
    """The same steps with one row in each batch, since a tight batch does not show where its rows end."""
    batch = config.batch.model_copy(update={"micro_size": 1})
    return _ShownPipeline(**dict(config.model_copy(update={"batch": batch})))


def each_step(loader: "Loader") -> Iterator[list["Batch"]]:
    """The batches of one step after another, through all epochs, or until a mixture has run out."""
    batches, is_mixture = [], "sources" in loader.stats()
    while True:
        is_at_start, step = not loader.progress, loader.step
        for batch in loader:
            batches.append(batch)
            if batch.ends_step:
                yield batches
                batches = []
        if is_mixture and is_at_start and loader.step == step:
            return


def next_step(loader: "Loader") -> list["Batch"]:
    if (batches := next(each_step(loader), None)) is None:
        raise StateError(f"There is no step {loader.step}: every source has reached max_passes before it.")
    return batches


def show_step(
    loader: "Loader", batches: list["Batch"], decoder: Decoder, most_rows: int | None, edges: bool = False
) -> ShownStep:
    """Describes a step from its batches, which have one row each. With `edges`, each run lists its tokens."""
    rows = [batch for batch in batches if not batch.is_filler]
    return ShownStep(
        step=batches[0].step,
        epoch=batches[0].epoch,
        rank=loader.rank,
        world_size=loader.world_size,
        num_rows=len(rows),
        tokens=sum(batch.num_tokens for batch in rows),
        supervised_tokens=sum(batch.supervised_tokens for batch in rows),
        rows=[Row(list(_show_segments(batch, decoder, edges))) for batch in rows[:most_rows]],
        objective=loader._context.config.objective.type,
    )


def _show_segments(batch: "Batch", decoder: Decoder, edges: bool) -> Iterator[ShownSegment]:
    """The keys of a contrastive batch start with the names of its columns, and each line of theirs is a segment."""
    prefixes = [key.removesuffix("input_ids") for key in batch._arguments if key.endswith("input_ids")]
    masks = [batch[f"{prefix}attention_mask"].bool() if prefix else batch.attention_mask for prefix in prefixes]
    tokens = chain.from_iterable(batch[f"{prefix}input_ids"][mask].tolist() for prefix, mask in zip(prefixes, masks))
    token_labels = iter(batch["labels"][masks[0]].tolist()) if batch.alignment != "none" else None
    sides = dict(enumerate(prefix[:-1] for prefix, mask in zip(prefixes, masks) if prefix for _ in mask))
    sides |= {place: side for pair in batch.pairs.tolist() for place, side in zip(pair, ("chosen", "rejected"))}
    for place, segment in enumerate(batch.segments()):
        ids = list(islice(tokens, segment.length))
        labels = list(islice(token_labels, segment.length)) if token_labels else None
        *targets, next_label = _unshift(labels or [batch.ignore_index] * len(ids), batch.alignment, batch.ignore_index)
        runs = [(trained, len(list(run))) for trained, run in groupby(target is not None for target in targets)]
        texts = decoder.decode_apart(ids, list(accumulate(length for _, length in runs))[:-1])
        each = iter(decoder.decode_each(ids) if edges else [])
        differ = any(target not in (None, token) for target, token in zip(targets, ids))
        shown = ShownSegment(
            *segment,
            runs=[
                Run(trained, length, text, list(islice(each, length)) or None)
                for (trained, length), text in zip(runs, texts)
            ],
            target_text=decoder.decode([target for target in targets if target is not None]) if differ else None,
            following_text=None if next_label is None else decoder.decode([next_label]),
            input_ids=ids,
            labels=labels,
            side=sides.get(place),
            label=batch["labels"][place].item() if "labels" in batch and not token_labels else None,
            reference=batch.references[place] if batch.references else None,
        )
        yield _with_original(shown, targets, decoder) if batch._spec.objective.model == "masked" else shown


def _with_original(masked: ShownSegment, targets: list[int | None], decoder: Decoder) -> ShownSegment:
    """The targets lie apart in the text, so they are shown apart."""
    original = [token if target is None else target for token, target in zip(masked.input_ids, targets)]
    chosen = "¦".join(decoder.decode([target]) for target in targets if target is not None)
    return replace(masked, target_text=chosen or None, original_text=decoder.decode(original))


def _unshift(labels: list[int], alignment: Alignment, ignore_index: int) -> list[int | None]:
    """Gives what is to be predicted in each token's place, and in the place after the last."""
    targets = [None if label == ignore_index else label for label in labels]
    return [None, *targets] if alignment == "shifted" else [*targets, None]
