"""Who stands behind each function of `loaders`, and at what setting. The report prints these."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.contest import Contender, Role
from benchmarks.data import Files
from benchmarks.process import Process, named
from benchmarks.shape import Figures, Input


@dataclass(frozen=True)
class Entrant:
    name: str
    setting: str
    role: Role = "peer"
    convert: str | None = None
    """The function that writes a folder in the entrant's own format."""
    needs_peers: bool = False
    process: Process = "forked"
    is_slow: bool = False

    def enter(
        self, measure: Callable[[], Figures], folder: Path, name: str = "", role: Role | None = None
    ) -> Contender:
        convert = named(f"loaders.{self.convert}") if self.convert else None
        details = self.setting, folder, convert, self.needs_peers, self.process, self.is_slow
        return Contender(name or self.name, role or self.role, measure, *details)


ENTRANTS = {
    "ours.on_local": Entrant("raypipe", "defaults, local engine", "raypipe"),
    "ours.on_local_cold": Entrant("raypipe", "stream: true, local engine, with loading the tokenizer", "raypipe"),
    "ours.on_ray": Entrant("raypipe", "defaults, Ray engine", "raypipe", process="ray"),
    "ours.on_ray_with_short_shuffle": Entrant("short shuffle", "raypipe, shuffle_bytes: 0", "reference", process="ray"),
    "ours.on_ray_starting": Entrant(
        "starting", "raypipe, with starting its actors", "reference", process="ray", is_slow=True
    ),
    "memmap.chunks": Entrant("memmap loop", "one index, two casts and a copy a batch", "reference"),
    "memmap.documents": Entrant("uniform shuffle", "of all documents, joined and cut", "reference"),
    "torchdata.chunks": Entrant("torchdata", "__getitems__ on a memmap, no workers"),
    "litdata.chunks": Entrant(
        "litdata", "TokensLoader, 64 MB chunks, no workers", convert="litdata.convert", is_slow=True
    ),
    "grain.chunks": Entrant("grain", "one read a batch, no threads", is_slow=True),
    "grain.first_fit": Entrant("grain", "first-fit in 1,000 bins, no threads", is_slow=True),
    "trl.best_fit": Entrant("TRL", "bfd_split ahead and untimed, numpy format", convert="trl.pack"),
    "trl_pairs.preferences": Entrant("TRL", "DPOTrainer's preprocessing and collator, padded"),
    "ray_data.ids": Entrant("Ray Data, tuned", "older reader, a block a file, joined and cut", process="ray"),
    "ray_data.ids_as_usual": Entrant(
        "Ray Data, stock", "its defaults, map_batches and iter_torch_batches", process="ray", is_slow=True
    ),
    "streaming.ids": Entrant("datasets streaming", "Arrow format, joined and cut", is_slow=True),
    "streaming.text": Entrant("datasets streaming", "encode_batch_fast, joined and cut"),
    "streaming.text_with_fastokens": Entrant(
        "datasets + fastokens", "a fast tokenizer engine, wired in by hand", "reference", needs_peers=True
    ),
    "streaming.text_as_usual": Entrant("datasets streaming", "its default shuffle, encode_batch_fast, joined and cut"),
    "streaming.ids_as_usual": Entrant("datasets streaming", "its default shuffle, joined and cut"),
    "zephon.ids_as_usual": Entrant("Zephon", "its default shuffle, inline runner, wrap"),
    "zephon.ids": Entrant("Zephon", "inline runner, row-group cache, wrap", is_slow=True),
    "zephon.text": Entrant("Zephon", "inline runner, row-group cache, wrap, encode_batch_fast", is_slow=True),
    "layouts.chats": Entrant("raypipe", "local engine, overlong: split, with the loss mask", "raypipe"),
    "layouts.in_layout": Entrant("raypipe", "read_ahead=0, with the loss mask", "raypipe"),
    "layouts.for_objective": Entrant("raypipe", "the objective's defaults, read_ahead=0", "raypipe"),
    "sources.in_form": Entrant("raypipe", "read_ahead=0, with counting the records", "raypipe"),
    "sources.from_ray_dataset": Entrant("raypipe", "Ray engine, with materialising it", "raypipe", process="ray"),
    "collators.batches": Entrant("datasets", "a batched map, then the usual collator, no workers"),
    "chat_template.chats": Entrant("transformers", "apply_chat_template on whole files, no loss mask"),
    "chat_template.in_layout": Entrant("transformers", "apply_chat_template, one batch, no loss mask or packing"),
}


def timed(loader: str, files: Files, *arguments: Any, name: str = "", role: Role | None = None) -> Contender:
    """Enters a loader for one whole pass."""
    measure = named("probes.passes.speed", named(f"loaders.{loader}", files.folder, *arguments), files.num_tokens)
    return ENTRANTS[loader].enter(measure, files.folder, name, role)


def on_inputs(
    loader: str, inputs: dict[str, Input], *arguments: Any, name: str = "", role: Role | None = None
) -> Contender:
    """Enters a loader for a pass over each input. The input's folder is the loader's last argument."""
    measure = named("probes.passes.over_inputs", named(f"loaders.{loader}", *arguments), inputs)
    return ENTRANTS[loader].enter(measure, inputs["short"].folder, name, role)
