"""Batches for BERT-style encoders, straight from text."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
import torch

from raypipe.errors import ConfigError, DataError
from raypipe.tokenize.base import to_strings
from raypipe.tokenize.encoder import load_encoder
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.inputs import find_template
from raypipe.tokenize.model_files import TOKENIZER, ModelFiles, spellings
from raypipe.tokenize.specs import with_parsed
from raypipe.util.arguments import check_integer
from raypipe.util.arrays import gather, offsets_of

_USUAL_MODEL_MAX_LENGTH = 512
_KEYS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True, eq=False)
class BertBatch(Mapping[str, torch.Tensor]):
    """Three int64 tensors of shape [texts, seq_len]. As a mapping, it is the model's arguments."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    token_type_ids: torch.Tensor

    @property
    def seq_len(self) -> int:
        return self.input_ids.shape[1]

    def __getitem__(self, key: str) -> torch.Tensor:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)


class BertTokenizer:
    """Turns a list of texts into a padded batch for a BERT-style encoder, with no pipeline.

    It encodes as transformers does. So "[MASK]" in a text becomes the mask token, which it does not in a pipeline.
    """

    def __init__(self, files: ModelFiles, max_length: int) -> None:
        known = HuggingFaceTokenizer(files)
        limit = files.settings.get("model_max_length", _USUAL_MODEL_MAX_LENGTH)
        least = max(len(known.opening + known.closing), 1)
        self.max_length = int(min(check_integer("max_length", max_length, least), limit))
        backend = tokenizers.Tokenizer.from_str(known.encoder.json)
        for key, entry in files.settings.items():
            if key.endswith(("_token", "_special_tokens")):
                for item in entry if isinstance(entry, list) else [entry]:
                    _register(backend, item, known)
        pad_token = files.token("pad")
        pad_id = known.pad_id if pad_token is None else backend.token_to_id(pad_token)
        if pad_id is None:
            raise ConfigError(f"{files.name} names no pad token. Set pad_token in its tokenizer_config.json.")
        spec = json.loads(backend.to_str())
        parsed = with_parsed(spec, {token["content"] for token in spec["added_tokens"]})
        self._encoder, self._pad_id = load_encoder(json.dumps(parsed), files.name), pad_id
        ids, types = template = find_template(self._encoder, 1)
        (at,) = template.places
        self._opening, self._closing = np.array([ids[:at], types[:at]]), np.array([ids[at + 1 :], types[at + 1 :]])
        """The ids and the token types of the tokens before a text, and of those after it."""
        self._text_type = types[at]

    @classmethod
    def from_dir(cls, path: str | os.PathLike[str], max_length: int = _USUAL_MODEL_MAX_LENGTH) -> "BertTokenizer":
        """Loads the tokenizer from a model's folder, or by the model's name on the Hugging Face hub."""
        return cls(ModelFiles.find(os.fspath(path)), max_length)

    @classmethod
    def from_bytes(
        cls,
        tokenizer: bytes,
        config: bytes | None = None,
        special_tokens_map: bytes | None = None,
        tokenizer_config: bytes | None = None,
        max_length: int = _USUAL_MODEL_MAX_LENGTH,
    ) -> "BertTokenizer":
        """Loads the tokenizer from the contents of a model's `.json` files. Pass None for a file that it lacks."""
        contents = {
            TOKENIZER: tokenizer,
            "config.json": config or b"",
            "special_tokens_map.json": special_tokens_map or b"",
            "tokenizer_config.json": tokenizer_config or b"",
        }
        return cls(ModelFiles("The given tokenizer", contents), max_length)

    def encode_batch(self, texts: Sequence[str]) -> BertBatch:
        """Encodes texts, and pads them to the longest. A text over `max_length` is cut, but keeps its closing token."""
        if isinstance(texts, str) or not len(texts):
            raise DataError("encode_batch needs a list of one or more texts.")
        ids, lengths = self._encoder.encode(to_strings(list(texts)))
        before, after = self._opening.shape[1], self._closing.shape[1]
        if lengths.max() > (room := self.max_length - before - after):
            starts, lengths = offsets_of(lengths)[:-1], np.minimum(lengths, room)
            ids = gather(ids, starts, lengths)
        places, stops = np.arange(before + lengths.max() + after), before + lengths[:, None]
        input_ids = np.full((len(lengths), len(places)), self._pad_id, np.int64)
        is_text = (places >= before) & (places < stops)
        input_ids[is_text], types = ids, is_text * self._text_type
        closing = np.arange(len(lengths))[:, None], stops + np.arange(after)
        input_ids[:, :before], types[:, :before] = self._opening
        input_ids[closing], types[closing] = self._closing
        return BertBatch(*map(torch.from_numpy, (input_ids, (places < stops + after).astype(np.int64), types)))


def _register(backend: tokenizers.Tokenizer, entry: object, known: HuggingFaceTokenizer) -> None:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    options = {flag: entry[flag] for flag in flags if flag in entry} if isinstance(entry, dict) else {}
    for text in spellings(entry):
        # A bare string says nothing of spaces, so it must not undo what tokenizer.json says.
        if options or text not in known.encoder.specials:
            backend.add_special_tokens([tokenizers.AddedToken(text, special=True, **options)])
