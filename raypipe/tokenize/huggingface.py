"""The `huggingface` tokenizer: any `tokenizer.json`, with the special tokens that its model's files name."""

import copy
import json
import re
from functools import cached_property
from typing import Any

import pyarrow as pa

from raypipe.errors import ConfigError
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.encoder import load_encoder
from raypipe.tokenize.model_files import TOKENIZER, ModelFiles
from raypipe.util.arrays import Array

_FIXED_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_SPEAKER = re.compile("system|developer|user|assistant|tool|function|observation|ipython", re.IGNORECASE)


class HuggingFaceTokenizer(Tokenizer):
    file_name = TOKENIZER

    def __init__(self, files: ModelFiles, eos_token: str | None = None, chat_template: str | None = None) -> None:
        self.files = files
        self.encoder = load_encoder(files.contents[TOKENIZER], files.name)
        self.chat_template = chat_template or files.chat_template
        self.tool_template = None if chat_template else files.tool_template
        """The template for chats that have tools, if the model has a separate one."""
        self.opening, self.closing = self._find_template()
        reference = self.encoder.reference

        def find(role: str, last_resort: int | None) -> int | None:
            token = files.token(role)
            found = [token and reference.token_to_id(token), files.token_id(role), last_resort]
            return next((number for number in found if isinstance(number, int) and number < len(self)), None)

        self.bos_id = find("bos", self.opening[0] if self.opening else None)
        self.eos_id = find("eos", self.closing[-1] if self.closing else None)
        self.pad_id = find("pad", self.encoder.saved_padding.get("pad_id"))
        self.unk_id = find("unk", self.encoder.unk_token and reference.token_to_id(self.encoder.unk_token))
        if eos_token is not None:
            self.eos_id = reference.token_to_id(eos_token)
            if self.eos_id is None:
                raise ConfigError(
                    f"tokenizer.eos_token is {eos_token!r}, which is not in the vocabulary of {files.name}. "
                    f"Its special tokens include {list(self.encoder.specials)[:8]}."
                )
        # Kept, so that a worker need not load the reference to spell them.
        named = {self.bos_id, self.eos_id, self.pad_id, self.unk_id, *self.closing}
        self._spellings = {token: reference.id_to_token(token) for token in named if token is not None}
        self.is_bert = bool(self.opening and self.closing) and (
            self.encoder.processor in ("BertProcessing", "RobertaProcessing")
            or self.spell(self.closing[-1]) in ("[SEP]", files.token("sep"))
            or "bert" in str(files.settings.get("model_type"))
        )

    def _find_template(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Seen from its effect on a stand-in text, so that every kind of post-processor is understood."""
        reference = self.encoder.reference
        text = reference.encode("", add_special_tokens=False)
        text.pad(1, pad_id=len(self))
        ids = reference.post_process(text).ids
        at = ids.index(len(self))
        return tuple(ids[:at]), tuple(ids[at + 1 :])

    def __len__(self) -> int:
        return self.encoder.size

    def spell(self, token: int) -> str:
        return self._spellings[token] if token in self._spellings else self.encoder.reference.id_to_token(token)

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens as config files and chat templates name them."""
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id, "unk_token": self.unk_id}
        return {name: self.spell(token) for name, token in ids.items() if token is not None}

    @property
    def model_config(self) -> dict[str, Any]:
        """The `config.json` beside the tokenizer. It is empty if there is none."""
        return self.files.parsed("config.json")

    def parsed_tokens(self, setting: str | tuple[str, ...] | None, in_examples: bool) -> frozenset[str]:
        """The special tokens that get their ids where a record spells them. All others stay text.

        `setting` is the source's `special_tokens`. `in_examples` is true for chats, completions and pairs.
        """
        specials = frozenset(self.encoder.specials)
        if isinstance(setting, tuple):
            if unknown := [token for token in setting if token not in specials]:
                raise ConfigError(
                    f"sources.special_tokens lists {unknown[0]!r}, which is no special token of {self.files.name}. "
                    f"Its special tokens include {list(self.encoder.specials)[:8]}."
                )
            return frozenset(setting)
        if setting == "parse":
            return specials
        return specials - self._structural_tokens if in_examples and setting is None else frozenset()

    @cached_property
    def _structural_tokens(self) -> frozenset[str]:
        """The special tokens that have a fixed role, or that a chat template prints."""
        ids = {self.bos_id, self.eos_id, self.pad_id, self.unk_id, *self.opening, *self.closing}
        stops = self.files.settings.get("eos_token_id")
        ids.update(stops if isinstance(stops, list) else [stops])
        named = {self.files.token(role) for role in _FIXED_ROLES}
        templates = f"{self.chat_template or ''}{self.tool_template or ''}"
        return frozenset(
            token
            for token, number in self.encoder.specials.items()
            # A template may put a token together around the speaker, as in `'<|' + message.role + '|>'`.
            if number in ids
            or token in named
            or (templates and all(part in templates for part in _SPEAKER.split(token)))
        )

    @cached_property
    def parsing(self) -> "HuggingFaceTokenizer":
        """The same tokenizer, but text that spells a special token becomes that token."""
        twin = copy.copy(self)
        twin.encoder = load_encoder(self.files.contents[TOKENIZER], self.files.name, parse=True)
        return twin

    @cached_property
    def control_tokens(self) -> tuple[str, ...]:
        """The special tokens that frame text. Those that stand for a word, such as UNK, are not among them."""
        words = {self.named_tokens.get("unk_token"), self.files.token("mask"), "<mask>", "[MASK]"}
        framing = {self.named_tokens.get("bos_token"), self.named_tokens.get("eos_token")}
        return tuple(token for token in self.encoder.specials if token.strip() and token not in words - framing)

    def decode_plain(self, ids: list[int]) -> str:
        return self.encoder.reference.decode(ids, skip_special_tokens=False)

    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        return self.encoder.encode(texts)

    def _identity(self) -> str:
        return self.encoder.fingerprint

    def _files(self, name: str) -> dict[str, str]:
        config = self.named_tokens | ({"chat_template": self.chat_template} if self.chat_template else {})
        if self.is_bert:
            config["sep_token"] = self.spell(self.closing[-1])
        return {name: self.encoder.json, "tokenizer_config.json": json.dumps(config, indent=2)}
