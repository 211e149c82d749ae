"""The `huggingface` tokenizer: any `tokenizer.json`, with the tokens that its model's other files list and name."""

import copy
import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from raypipe.errors import ConfigError
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.encoder import Encoder, continuing_encoder, load_encoder, parsing_encoder
from raypipe.tokenize.inference import InferenceTokenizer, build_with_transformers
from raypipe.tokenize.model_files import ADDED_TOKENS, TOKENIZER, ModelFiles
from raypipe.tokenize.token_bytes import count_token_bytes
from raypipe.util.arrays import Array
from raypipe.util.digest import digest

_FIXED_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_SPEAKER = re.compile("system|developer|user|assistant|tool|function|observation|ipython", re.IGNORECASE)
_GENERIC_CLASSES = ("TokenizersBackend", "PreTrainedTokenizerFast")


class HuggingFaceTokenizer(Tokenizer):
    file_name = TOKENIZER

    def __init__(
        self,
        files: ModelFiles,
        eos_token: str | None = None,
        chat_template: str | None = None,
        add_bos: bool | None = None,
    ) -> None:
        self.files = files
        stored = load_encoder(files.contents[TOKENIZER], files.name)
        self.encoder = stored.with_tokens(files.listed_tokens, files.name)
        self.chat_template = chat_template or files.chat_template
        self.tool_template = None if chat_template else files.tool_template
        """The template for chats that have tools, if the model has a separate one."""
        self.opening, self.closing = self._find_template()
        ids = self._find_special_ids(eos_token, len(self))
        self.bos_id, self.eos_id, self.pad_id, self.unk_id = ids.values()
        if eos_token is not None and self.eos_id is None:
            raise ConfigError(
                f"tokenizer.eos_token is {eos_token!r}, which is not in the vocabulary of {files.name}. "
                f"Its special tokens include {list(self.encoder.specials)[:8]}."
            )
        # A fingerprint's first part knows only the vocabulary of tokenizer.json.
        self._stored_fingerprint, self._stored_ids = stored.fingerprint, self._find_special_ids(eos_token, stored.size)
        self._has_listed_tokens = self.encoder is not stored
        # Kept, so that a worker need not load the reference to spell them.
        named = {*ids.values(), *self._stored_ids.values(), *self.closing}
        self._spellings = {token: self.encoder.reference.id_to_token(token) for token in named if token is not None}
        self.is_bert = bool(self.opening and self.closing) and (
            self.encoder.processor in ("BertProcessing", "RobertaProcessing")
            or self.spell(self.closing[-1]) in ("[SEP]", files.token("sep"))
            or "bert" in str(files.settings.get("model_type"))
        )
        self.needs_bos = self._shows_bos() if add_bos is None else add_bos

    def _find_template(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Finds the template from its effect on a stand-in text, so that any kind of post-processor is understood."""
        reference = self.encoder.reference
        text = reference.encode("", add_special_tokens=False)
        text.pad(1, pad_id=len(self))
        ids = reference.post_process(text).ids
        at = ids.index(len(self))
        return tuple(ids[:at]), tuple(ids[at + 1 :])

    def _find_special_ids(self, eos_token: str | None, limit: int) -> dict[str, int | None]:
        """The ids of BOS, EOS, PAD and UNK, among those below `limit`."""
        to_id, unknown = self.encoder.reference.token_to_id, self.encoder.unk_token
        last_resorts = {
            "bos": self.opening[0] if self.opening else None,
            "eos": self.closing[-1] if self.closing else None,
            "pad": self.encoder.saved_padding.get("pad_id"),
            "unk": unknown and to_id(unknown),
        }
        ids = {}
        for role, last_resort in last_resorts.items():
            token = self.files.token(role)
            found = [token and to_id(token), self.files.token_id(role), last_resort]
            ids[role] = next((number for number in found if isinstance(number, int) and number < limit), None)
        return ids if eos_token is None else ids | {"eos": to_id(eos_token)}

    def _shows_bos(self) -> bool:
        """Whether the config or a chat template shows that the model's texts open with BOS."""
        if self.bos_id is None:
            return False
        templates = f"{self.chat_template or ''}{self.files.chat_template or ''}"
        return self.files.settings.get("add_bos_token") is True or bool(re.search(r"\bbos_token\b", templates))

    def __len__(self) -> int:
        return self.encoder.size

    def spell(self, token: int) -> str:
        return self._spellings[token] if token in self._spellings else self.encoder.reference.id_to_token(token)

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens as config files and chat templates name them."""
        return self._name({"bos": self.bos_id, "eos": self.eos_id, "pad": self.pad_id, "unk": self.unk_id})

    def _name(self, ids: dict[str, int | None]) -> dict[str, str]:
        return {f"{role}_token": self.spell(token) for role, token in ids.items() if token is not None}

    @property
    def mask_id(self) -> int | None:
        """Many tokenizers have a mask token that none of their files names."""
        named, specials = self.files.token("mask"), self.encoder.specials
        return self.encoder.reference.token_to_id(named) if named else specials.get("[MASK]", specials.get("<mask>"))

    @property
    def model_config(self) -> dict[str, Any]:
        """The `config.json` beside the tokenizer. It is empty if there is none."""
        return self.files.parsed("config.json")

    @cached_property
    def inference(self) -> InferenceTokenizer:
        """What encodes chats, completions and pairs. Plain text never needs it, and so never imports transformers."""
        built = build_with_transformers(self.files) or InferenceTokenizer(self.encoder, {})
        if not built.class_name:  # Without transformers' word, BERT's own template shows that the model takes them.
            built = built._replace(takes_token_types=self.is_bert and self.spell(self.closing[-1]) == "[SEP]")
        return built._replace(named_tokens=built.named_tokens | self.named_tokens)

    def parsed_tokens(self, setting: str | tuple[str, ...] | None, in_examples: bool) -> frozenset[str]:
        """The special tokens that get their ids where a record spells them. All others stay text.

        `setting` is the source's `special_tokens`. `in_examples` is true for chats, completions and pairs.
        """
        specials = (self.inference if in_examples else self).encoder.specials
        if isinstance(setting, tuple):
            if unknown := [token for token in setting if token not in specials | self.encoder.specials]:
                raise ConfigError(
                    f"sources.special_tokens lists {unknown[0]!r}, which is no special token of {self.files.name}. "
                    f"Its special tokens include {list(specials)[:8]}."
                )
            return frozenset(setting)
        if setting == "parse":
            return frozenset(specials)
        return self._free_tokens if in_examples and setting is None else frozenset()

    @cached_property
    def _free_tokens(self) -> frozenset[str]:
        """The special tokens that have no fixed role and that no chat template prints, such as those a user added."""
        ids = {self.bos_id, self.eos_id, self.pad_id, self.unk_id, *self.opening, *self.closing}
        stops = self.files.settings.get("eos_token_id")
        ids.update(stops if isinstance(stops, list) else [stops])
        named = {self.inference.named_tokens.get(f"{role}_token") for role in _FIXED_ROLES}
        named |= {self.files.token(role) for role in _FIXED_ROLES}
        templates = f"{self.chat_template or ''}{self.tool_template or ''}"

        def is_printed(token: str) -> bool:
            """A template may put a token together around the speaker, as in `'<|' + message.role + '|>'`."""
            return all(part in templates for part in _SPEAKER.split(token))

        return frozenset(
            token
            for token, number in self.inference.encoder.specials.items()
            if number < len(self) and not (number in ids or token in named or is_printed(token))
        )

    def for_source(self, setting: str | tuple[str, ...] | None, in_examples: bool) -> "HuggingFaceTokenizer":
        """A copy that encodes a source's texts. The arguments are those of `parsed_tokens`."""
        encoder = (self.inference if in_examples else self).encoder
        return self._with_encoder(parsing_encoder(encoder, self.parsed_tokens(setting, in_examples)))

    def continuing(self) -> "HuggingFaceTokenizer":
        """A copy for texts that go on from others, and so get no space before them."""
        return self._with_encoder(continuing_encoder(self.encoder))

    def _with_encoder(self, encoder: Encoder) -> "HuggingFaceTokenizer":
        twin = copy.copy(self)
        twin.encoder = encoder
        return twin

    @cached_property
    def control_tokens(self) -> tuple[str, ...]:
        """The special tokens that frame text. Those that stand for a word, such as UNK, are not among them."""
        words = {self.named_tokens.get("unk_token"), self.files.token("mask"), "<mask>", "[MASK]"}
        framing = {self.named_tokens.get("bos_token"), self.named_tokens.get("eos_token")}
        return tuple(token for token in self.encoder.specials if token.strip() and token not in words - framing)

    def decode_plain(self, ids: list[int]) -> str:
        return self.encoder.decoder.decode(ids)

    def count_token_bytes(self) -> Array:
        return count_token_bytes(self.encoder, len(self))

    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        return self.encoder.encode(texts)

    def _encode_one(self, text: str) -> list[int] | None:
        return self.encoder.backends.encode_one(text)

    def _identity(self) -> str:
        return self._stored_fingerprint

    def _identity_ids(self) -> tuple[int | None, ...]:
        return tuple(self._stored_ids[role] for role in ("bos", "eos", "unk"))

    def _details(self) -> list[object]:
        adds_bos = self.affixes(self.needs_bos, False)[0] != list(self.opening)
        return [self.encoder.details, self.bos_id, self.eos_id, adds_bos, self.tool_template]

    @property
    def chat_identity(self) -> tuple[str, dict[str, str]]:
        """The vocabulary and the named tokens in the fingerprint of chats.

        Loader states hold it, so like a fingerprint's first part it must never change. It therefore knows neither
        `added_tokens.json` nor the hub name, which `examples_fingerprint` covers.
        """
        files, declared = self.files, self.files.settings.get("tokenizer_class")
        may_be_routed = self.inference.class_name in _GENERIC_CLASSES and declared not in _GENERIC_CLASSES
        if may_be_routed or (self._has_listed_tokens and ADDED_TOKENS in files.contents):
            contents = {name: content for name, content in files.contents.items() if name != ADDED_TOKENS}
            files = replace(files, name=TOKENIZER, contents=contents)
        names = self._name(self._stored_ids)
        built = build_with_transformers(files)
        return (built.encoder.fingerprint, built.named_tokens | names) if built else (self._stored_fingerprint, names)

    @property
    def examples_fingerprint(self) -> str:
        """A digest of what decides the ids of chats, completions and pairs, beyond `fingerprint`."""
        encoder = self.inference.encoder
        return digest(encoder.fingerprint, encoder.details, sorted(self._free_tokens))[:8]

    def _files(self, name: str) -> dict[str, str]:
        """The model's `config.json` is not written, since the folder may hold a model that has been changed."""
        config = self.files.tokenizer_config | self.named_tokens
        if self.inference.class_name:
            config["tokenizer_class"] = self.inference.class_name
        if self.is_bert:
            config["sep_token"] = self.spell(self.closing[-1])
        if self._shows_bos():
            config["add_bos_token"] = True
        templates = {"default": self.chat_template, "tool_use": self.tool_template}
        if self.tool_template:
            config["chat_template"] = [{"name": key, "template": text} for key, text in templates.items() if text]
        elif self.chat_template:
            config["chat_template"] = self.chat_template
        files = {name: load_encoder(self.files.contents[TOKENIZER], self.files.name).json}
        if added := self.files.parsed(ADDED_TOKENS):
            files[ADDED_TOKENS] = json.dumps(added, indent=2)
        return files | {"tokenizer_config.json": json.dumps(config, indent=2)}
