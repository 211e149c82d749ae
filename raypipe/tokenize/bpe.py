"""The `bpe` tokenizer: ids 0 to 255 are bytes, and merge m is id 256 + m. `tokenizers` trains and runs it."""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import tokenizers

from raypipe.config import TokenizerConfig
from raypipe.errors import ConfigError, DataError
from raypipe.tokenize.base import Tokenizer, batches_of, read_vocabulary
from raypipe.tokenize.encoder import Encoder
from raypipe.tokenize.specs import split_bytes_by
from raypipe.tokenize.token_bytes import count_token_bytes
from raypipe.tokenize.words.recipe import GPT4_PATTERN
from raypipe.tokenize.words.vocabularies import byte_characters
from raypipe.util.arrays import Array

FILE_NAMES = ("tokenizer.json", "tokenizer.rustbpe.json")


class BpeTokenizer(Tokenizer):
    """Its special ids come from the config and are not stored."""

    file_name = FILE_NAMES[0]

    def __init__(self, encoder: Encoder, config: TokenizerConfig) -> None:
        self.encoder = encoder
        self.bos_id, self.eos_id, self.pad_id, self.unk_id = config.bos_id, config.eos_id, config.pad_id, config.unk_id
        self._size = max(
            encoder.size, config.mergeable_vocab_size or 0, max(_special_ids(config).values(), default=0) + 1
        )

    @classmethod
    def fit(cls, texts: Iterable[str], config: TokenizerConfig) -> "BpeTokenizer":
        size, pattern = config.mergeable_vocab_size, config.pattern or GPT4_PATTERN
        if size is None:
            raise ConfigError("tokenizer.mergeable_vocab_size is required to fit a bpe. It includes the 256 bytes.")
        for name, token in _special_ids(config).items():
            if token < size:
                raise ConfigError(f"tokenizer.{name} is {token}, which is also a byte or a merge. Use {size} or more.")
        try:
            learner = tokenizers.Tokenizer.from_str(json.dumps(_spec(pattern, byte_characters(), [])))
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise ConfigError(f"tokenizer.pattern {pattern!r} is not a valid regular expression: {error}") from None
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=byte_characters(), show_progress=False
        )
        learner.train_from_iterator((text for _, batch in batches_of(texts) for text in batch.to_pylist()), trainer)
        # The trainer numbers the bytes by their stand-in characters, so the vocabulary is numbered again.
        merges = json.loads(learner.to_str())["model"]["merges"]
        tokens = list(dict.fromkeys(byte_characters() + [left + right for left, right in merges]))
        return cls(Encoder(json.dumps(_spec(pattern, tokens, merges)), "The fitted bpe"), config)

    @classmethod
    def load(cls, config: TokenizerConfig) -> "BpeTokenizer":
        file, content = read_vocabulary(config.path, *FILE_NAMES)
        try:
            saved = json.loads(content)
            spec = saved if "model" in saved else _from_rustbpe(saved, file)
        except (ValueError, KeyError, TypeError):
            raise DataError(
                f"{file} is neither a tokenizer.json nor a rustbpe file with a pattern and merges."
            ) from None
        return cls(Encoder(json.dumps(spec), str(file)), config)

    def __len__(self) -> int:
        return self._size

    def decode_plain(self, ids: list[int]) -> str:
        return "".join(
            "?" * len(list(run)) if unknown else self.encoder.reference.decode(list(run))
            for unknown, run in groupby(ids, lambda token: token == self.unk_id)
        )

    def count_token_bytes(self) -> Array:
        return count_token_bytes(self.encoder, len(self))

    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        return self.encoder.encode(texts)

    def _encode_one(self, text: str) -> list[int] | None:
        return self.encoder.backends.encode_one(text)

    def _identity(self) -> str:
        return self.encoder.fingerprint

    def _details(self) -> str:
        return self.encoder.details

    def _files(self, name: str) -> dict[str, str]:
        return {name: self.encoder.json}


def _special_ids(config: TokenizerConfig) -> dict[str, int]:
    return config.model_dump(include={"bos_id", "eos_id", "pad_id", "unk_id"}, exclude_none=True)


def _spec(pattern: str, tokens: list[str], merges: list[list[str]]) -> dict[str, Any]:
    pre_tokenizer = split_bytes_by(pattern)
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": pre_tokenizer,
        "decoder": pre_tokenizer["pretokenizers"][-1],
        "model": {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges},
    }


def _from_rustbpe(saved: dict[str, Any], file: Path) -> dict[str, Any]:
    tokens, merges = byte_characters(), []
    for merge in sorted(saved["merges"], key=lambda merge: merge["token_id"]):
        parts = merge["left"], merge["right"]
        if merge["token_id"] != len(tokens) or not all(0 <= part < len(tokens) for part in parts):
            raise DataError(f"{file} is damaged: {merge} should join two earlier ids into id {len(tokens)}.")
        merges.append([tokens[part] for part in parts])
        tokens.append("".join(merges[-1]))
    if len(set(tokens)) < len(tokens):
        raise DataError(f"{file} gives two ids the same bytes, which `tokenizers` cannot represent.")
    return _spec(saved["pattern"], tokens, merges)
