"""The `huggingface` tokenizer: any `tokenizer.json`, with the special tokens that its model's files name."""

import copy
import json
from functools import cached_property

import pyarrow as pa

from raypipe.errors import ConfigError
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.encoder import load_encoder
from raypipe.tokenize.model_files import TOKENIZER, ModelFiles
from raypipe.util.arrays import Array


class HuggingFaceTokenizer(Tokenizer):
    file_name = TOKENIZER

    def __init__(self, files: ModelFiles, eos_token: str | None = None, chat_template: str | None = None) -> None:
        self.files = files
        self.encoder = load_encoder(files.contents[TOKENIZER], files.name)
        self.chat_template = chat_template or files.chat_template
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
