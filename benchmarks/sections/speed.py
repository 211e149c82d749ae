"""Whole passes beside the best peers, in tokens a second on the wall clock."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.contest import Contender, Contest
from benchmarks.data import Data
from benchmarks.entrants import timed
from benchmarks.process import named
from benchmarks.shape import GPT2, SMOLLM2

_TURNS = 3
# Where a whole pass would take a minute, the data is every nth document, or one copy of the corpus and not several.
_TEXT_SAMPLE, _CHAT_SAMPLE, _SHORT_SAMPLE, _PAIR_SAMPLE = 4, 8, 32, 8
_GROWTH = 10


def gpt2(data: Data) -> Iterator[Contest]:
    whole, sample = data.text(GPT2), data.text(GPT2, _TEXT_SAMPLE)
    contenders = [
        timed("ours.on_local", whole, GPT2),
        timed("streaming.text", sample, GPT2),
        timed("zephon.text", sample, GPT2),
        timed("streaming.text_with_fastokens", whole, GPT2),
    ]
    yield Contest("gpt2", "Raw text to packed batches, GPT-2", contenders, turns=_TURNS)


def chat(data: Data) -> Iterator[Contest]:
    title = "Chats of 3 replies of 300 bytes to packed batches, SmolLM2"
    yield Contest("chat", title, _chat_contenders(data, 3, 300, 2), turns=_TURNS)


def packed(data: Data) -> Iterator[Contest]:
    one_copy = data.megatron(1)
    contenders = [
        timed("ours.on_local", data.megatron(data.copies)),
        timed("trl.best_fit", one_copy),
        timed("grain.first_fit", one_copy),
    ]
    yield Contest("packed", "Megatron documents, shuffled and packed", contenders, turns=_TURNS)


def chunks(data: Data) -> Iterator[Contest]:
    loaders = "ours.on_local", "torchdata.chunks", "litdata.chunks", "grain.chunks", "memmap.chunks"
    contenders = [timed(loader, data.flat()) for loader in loaders]
    yield Contest("chunks", "Fixed chunks of a flat token file", contenders, turns=_TURNS)


def parquet(data: Data) -> Iterator[Contest]:
    ids, one_copy = data.parquet_ids(data.copies), data.parquet_ids(1)
    contenders = [
        timed("ours.on_ray", ids),
        timed("ours.on_ray_with_short_shuffle", ids),
        timed("ours.on_ray_starting", ids),
        timed("ray_data.ids", ids),
        timed("ray_data.ids_as_usual", ids),
        timed("streaming.ids", one_copy),
        timed("zephon.ids", one_copy),
    ]
    yield Contest("parquet", "Parquet token ids, with Ray started already", contenders, turns=_TURNS)

    text = data.text(GPT2)
    contenders = [
        timed("sources.from_ray_dataset", text),
        timed("ours.on_ray", text, GPT2, name="files", role="reference"),
    ]
    yield Contest("ray-dataset", "A Ray dataset of Parquet text as the source, GPT-2", contenders)


def variants(data: Data) -> Iterator[Contest]:
    contenders = [
        timed("ours.on_local", data.text(SMOLLM2), SMOLLM2),
        timed("streaming.text", data.text(SMOLLM2, 2 * _TEXT_SAMPLE), SMOLLM2),
    ]
    yield Contest("smollm2", "Raw text to packed batches, SmolLM2", contenders)
    yield Contest("chat-50", "Chats of 50 replies of 30 bytes, SmolLM2", _chat_contenders(data, 50, 30, 8))

    contenders = [
        timed(loader, data.pairs(_PAIR_SAMPLE), GPT2) for loader in ("ours.on_local", "trl_pairs.preferences")
    ]
    yield Contest("pairs", "Preference pairs of plain text, GPT-2", contenders)

    contenders = [
        timed("ours.on_local", data.short_megatron(data.copies)),
        timed("trl.best_fit", data.short_sample(_SHORT_SAMPLE)),
    ]
    yield Contest("short", "Documents of 30 tokens, shuffled and packed", contenders)

    contenders = [
        timed("ours.on_local", data.text_with_giants(), GPT2),
        timed("ours.on_local", data.text(GPT2), GPT2, name="without them", role="reference"),
    ]
    yield Contest("giants", "Twenty 2 MB documents among the text, GPT-2", contenders)

    contenders = []
    for times in _GROWTH, 1:
        files = data.linked(data.megatron(data.copies), times)
        measure = named(
            "probes.passes.speed_and_memory", named("loaders.ours.on_local", files.folder), files.num_tokens
        )
        entered = (
            timed("ours.on_local", files) if times > 1 else timed("ours.on_local", files, name="once", role="reference")
        )
        contenders.append(replace(entered, measure=measure, process="spawned"))
    yield Contest("growth", "Ten times the Megatron documents", contenders)


def _chat_contenders(data: Data, replies: int, turn_bytes: int, every: int) -> list[Contender]:
    return [
        timed("layouts.chats", data.chats(replies, turn_bytes, every), SMOLLM2),
        timed("chat_template.chats", data.chats(replies, turn_bytes, every * _CHAT_SAMPLE), SMOLLM2),
    ]
