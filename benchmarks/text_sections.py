"""The sections on forms of text other than plain Parquet: chats, and JSON Lines."""

from collections.abc import Iterator

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data, Files
from benchmarks.entrants import ENTRANTS
from benchmarks.process import named
from benchmarks.shape import GPT2, SMOLLM2

_CHATS = {"chat-3": (3, 300, 2), "chat-50": (50, 300, 2), "chat-50-short": (50, 30, 4)}
"""The replies in a chat, the bytes in a turn, and of how many documents one is used."""
_PEER_SAMPLE = 8
CHAT_WORKS = {key: f"Chats of {replies} replies of {size} bytes" for key, (replies, size, _) in _CHATS.items()}


def chat(data: Data) -> Iterator[Contest]:
    for key, (replies, size, every) in _CHATS.items():
        contenders = [
            _timed("our_chats.chats", data.chats(replies, size, every), SMOLLM2),
            _timed("chat_template.chats", data.chats(replies, size, every * _PEER_SAMPLE), SMOLLM2),
        ]
        yield Contest(key, f"{CHAT_WORKS[key]} to packed batches, SmolLM2", contenders)


def jsonl(data: Data) -> Iterator[Contest]:
    contenders = [
        _timed("ours.on_local", data.text_as_jsonl(), GPT2, "JSON Lines"),
        _timed("ours.on_local", data.text(GPT2), GPT2, "Parquet", "reference"),
    ]
    yield Contest("jsonl", "The same text as JSON Lines, once its records are counted, GPT-2", contenders)


def _timed(loader: str, files: Files, tokenizer: str, name: str = "", role: Role | None = None) -> Contender:
    measure = named("probes.passes.speed", named(f"loaders.{loader}", files.folder, tokenizer), files.num_tokens)
    return ENTRANTS[loader].enter(measure, files.folder, name, role)
