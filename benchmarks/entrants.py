"""Who stands behind each function of `loaders`, and at what setting. The report prints these."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contest import Contender, Role
from benchmarks.process import named
from benchmarks.shape import Figures


@dataclass(frozen=True)
class Entrant:
    name: str
    setting: str
    role: Role = "peer"
    convert: str | None = None
    """The function that writes a folder in the entrant's own format."""
    needs_peers: bool = False

    def enter(self, measure: Callable[[], Figures], folder: Path, name: str, role: Role | None) -> Contender:
        convert = named(f"loaders.{self.convert}") if self.convert else None
        return Contender(name or self.name, role or self.role, measure, self.setting, folder, convert, self.needs_peers)


ENTRANTS = {
    "ours.on_local": Entrant("raypipe", "defaults, local engine", "raypipe"),
    "ours.on_local_cold": Entrant("raypipe", "stream: true, local engine, with loading the tokenizer", "raypipe"),
    "ours.selecting": Entrant("raypipe", "local engine", "raypipe"),
    "ours.keeping": Entrant("raypipe", "local engine, reading the columns of every batch", "raypipe"),
    "ours.on_ray": Entrant("raypipe", "defaults, Ray engine", "raypipe"),
    "memmap.chunks": Entrant("memmap loop", "one index, two casts and a copy a batch", "reference"),
    "memmap.documents": Entrant("uniform shuffle", "of all documents, joined and cut", "reference"),
    "torchdata.chunks": Entrant("torchdata", "__getitems__ on a memmap, no workers"),
    "litdata.chunks": Entrant("litdata", "TokensLoader, 64 MB chunks, no workers", convert="litdata.convert"),
    "grain.chunks": Entrant("grain", "one read a batch, no threads"),
    "grain.first_fit": Entrant("grain", "first-fit in 1,000 bins, no threads"),
    "trl.best_fit": Entrant("TRL", "bfd_split ahead and untimed, numpy format", convert="trl.pack"),
    "trl_pairs.preferences": Entrant("TRL", "DPOTrainer's preprocessing and collator, padded"),
    "ray_data.ids": Entrant("Ray Data, tuned", "older reader, a block a file, joined and cut"),
    "ray_data.ids_as_usual": Entrant("Ray Data, stock", "its defaults, map_batches and iter_torch_batches"),
    "streaming.ids": Entrant("datasets streaming", "Arrow format, joined and cut"),
    "streaming.text": Entrant("datasets streaming", "encode_batch_fast, joined and cut"),
    "streaming.text_with_fastokens": Entrant(
        "datasets + fastokens", "raypipe's tokenizer engine, wired in by hand", "reference", needs_peers=True
    ),
    "streaming.text_as_usual": Entrant("datasets streaming", "its default shuffle, encode_batch_fast, joined and cut"),
    "streaming.ids_as_usual": Entrant("datasets streaming", "its default shuffle, joined and cut"),
    "streaming.mapped": Entrant("datasets", "a shuffled Dataset, encode_batch_fast, joined and cut"),
    "zephon.ids_as_usual": Entrant("Zephon", "its default shuffle, inline runner, wrap"),
    "zephon.ids": Entrant("Zephon", "inline runner, row-group cache, wrap"),
    "zephon.text": Entrant("Zephon", "inline runner, row-group cache, wrap, encode_batch_fast"),
    "our_objectives.batches": Entrant("raypipe", "the objective's defaults, local engine", "raypipe"),
    "collators.batches": Entrant("datasets", "a batched map, then the usual collator, no workers"),
    "our_chats.chats": Entrant("raypipe", "local engine, overlong: split, with the loss mask", "raypipe"),
    "chat_template.chats": Entrant("transformers", "apply_chat_template on whole files, no loss mask"),
}
