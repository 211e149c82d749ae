"""Conversations to ids, with labels on the assistant's replies and their end-of-turn tokens only.

Most chat templates do not say where a reply is. So the conversation is rendered again with a marker in place of each
reply: what the two renderings share before and after the marker is the template's, and the rest is the reply.
"""

import json
import re
import tempfile
from datetime import date
from functools import cached_property
from itertools import chain
from os.path import commonprefix
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import tokenizers

from raypipe.errors import ConfigError, SampleError
from raypipe.tokenize.encoder import Encoder, load_encoder
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array, id_dtype
from raypipe.util.digest import digest
from raypipe.util.documents import Documents, masked

Message = dict[str, Any]

# Unicode noncharacters, which are set aside for a program's private use.
_OPEN, _CLOSE, _GUARD, _REPLY, _BEGIN, _END = map(chr, range(0xFDD0, 0xFDD6))
_RESERVED = re.compile(rf"[{_OPEN}-{_END}\ud800-\udfff]")
_CONTROL = re.compile(rf"\s*{_OPEN}\d+{_CLOSE}")
_GENERATION_TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_TEMPLATE_DATE = date(2025, 1, 1)
"""For templates that print the date. Today's would change the stream overnight."""
_CONVERSATIONS_AT_ONCE = 256
_REMEDY = "Give a tokenizer.chat_template that marks replies with {% generation %} and {% endgeneration %}."


class _UnusableError(Exception):
    """Why one conversation cannot be encoded."""


class ChatEncoder:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                "A source holds chats, but the tokenizer has no chat template. Set tokenizer.chat_template."
            )
        self._encoder, self._names = _as_transformers_has_it(tokenizer)
        self._source = tokenizer.chat_template
        self.fingerprint = digest(self._source, self._encoder.fingerprint, self._names)
        self._is_marked = bool(_GENERATION_TAGS.search(self._source))
        # Longest first, so that a token wins over its own prefix.
        self._special = re.compile("|".join(map(re.escape, sorted(self._encoder.specials, key=len)[::-1])) or "(?!)")
        turns = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(["user", "assistant"] * 2)]
        try:
            ending = self._render([turns[0], {"role": "assistant", "content": _REPLY}], None).partition(_REPLY)[2]
            self._end_of_turn = ending.rstrip()
            text, replies = self._find_replies(turns, None)
            if [re.findall(r"Turn \d", text[start:stop]) for start, stop in replies] != [["Turn 1"], ["Turn 3"]]:
                raise _UnusableError(f"does not show each reply once and apart from the other turns. {_REMEDY}")
        except _UnusableError as error:
            raise ConfigError(f"The chat template cannot be used: a plain conversation {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_template", "_backend")}

    def encode(self, conversations: pa.Array, tools: pa.Array) -> Documents:
        """Both arrays hold JSON text. An empty conversation gives an empty segment."""
        rendered = []
        for index, (messages, offered) in enumerate(zip(conversations.to_pylist(), tools.to_pylist())):
            try:
                turns = _as_messages(self._parse(messages))
                rendered.append(self._find_replies(turns, self._parse(offered) or None) if turns else ("", []))
            except _UnusableError as error:
                raise SampleError(index, str(error)) from None
        starts = range(0, max(len(rendered), 1), _CONVERSATIONS_AT_ONCE)
        return Documents.join([self._tokenize(rendered[start : start + _CONVERSATIONS_AT_ONCE]) for start in starts])

    def _parse(self, text: str | None) -> Any:
        try:
            return self._guard(json.loads(text)) if text else None
        except ValueError as error:
            raise _UnusableError(f"holds text that is not JSON where a list belongs: {error}") from None

    def _guard(self, value: Any) -> Any:
        """Break up control tokens that are typed in the data, so that only the template's own are found."""
        if isinstance(value, str):
            if found := _RESERVED.search(value):
                raise _UnusableError(f"holds U+{ord(found[0]):04X}, which is not a character. Remove it.")
            return self._special.sub(lambda found: f"{found[0][0]}{_GUARD}{found[0][1:]}", value)
        if isinstance(value, dict):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        return [self._guard(item) for item in value] if isinstance(value, list) else value

    def _render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        """The text, with each of the template's control tokens replaced by its id in private brackets."""
        template, specials = self._template, self._encoder.specials
        try:
            text = template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompt)
        except Exception as error:  # A template can fail in any way that Python can.
            raise _UnusableError(f"is refused by the chat template: {error!s:.300}") from None
        text = self._special.sub(lambda found: f"{_OPEN}{specials[found[0]]}{_CLOSE}", text)
        return text.replace(_GUARD, "").replace(json.dumps(_GUARD)[1:-1], "")

    def _find_replies(self, messages: list[Message], tools: Any) -> tuple[str, list[tuple[int, int]]]:
        """The rendered text, and where each reply starts and stops in it."""
        text = self._render(messages, tools)
        if self._is_marked:
            parts = re.split(f"[{_BEGIN}{_END}]", text)
            offsets = np.cumsum([len(part) for part in parts]).tolist()
            return "".join(parts), list(zip(offsets[::2], offsets[1::2]))
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        return text, [self._find_reply(messages, tools, turn, text) for turn in turns]

    def _find_reply(self, messages: list[Message], tools: Any, turn: int, text: str) -> tuple[int, int]:
        stand_in = {"role": "assistant", "content": _REPLY}
        before, *rest = self._render([*messages[:turn], stand_in, *messages[turn + 1 :]], tools).split(_REPLY)
        undecidable = _UnusableError(
            f"has a reply (message {turn}) whose place in the template's text is unclear. {_REMEDY}"
        )
        if len(rest) != 1:
            raise undecidable
        start = len(commonprefix([before, text]))  # noqa: RUF071 (these are not paths)
        if before[start:].strip():
            # The template opens this kind of reply differently, so start where the model would at inference.
            prompt = self._render(messages[:turn], tools, prompt=True)
            has_header = prompt != self._render(messages[:turn], tools)
            if not (has_header and before.startswith(prompt) and text.startswith(prompt)):
                raise undecidable
            start = len(prompt)
        control = _CONTROL.match(rest[0])
        end_of_turn = control[0] if control and self._end_of_turn else self._end_of_turn
        after = rest[0].removeprefix(end_of_turn)
        if not (rest[0].startswith(end_of_turn) and text.endswith(after) and start <= len(text) - len(after)):
            raise undecidable
        return start, len(text) - len(after)

    def _tokenize(self, rendered: list[tuple[str, list[tuple[int, int]]]]) -> Documents:
        backend, true_ids = self._backend
        encodings = backend.encode_batch([text for text, _ in rendered], add_special_tokens=False)
        ids, masks = [], [np.zeros(0, bool)]
        for encoding, (_, replies) in zip(encodings, rendered):
            ids.append(encoding.ids)
            starts, stops = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2).T
            masks.append(np.zeros(len(starts), bool))
            for start, stop in replies:
                masks[-1] |= (starts < stop) & (stops > start) & (start < stop)
        tokens = true_ids[np.fromiter(chain.from_iterable(ids), np.int64)]
        return Documents.of(tokens, np.fromiter(map(len, ids), np.int64), labels=masked(tokens, np.concatenate(masks)))

    @cached_property
    def _backend(self) -> tuple[tokenizers.Tokenizer, Array]:
        """A tokenizer that knows each control token by its bracketed id only, and the true id of each of its ids."""
        backend = tokenizers.Tokenizer.from_str(self._encoder.json)
        backend.encode_special_tokens, backend.post_processor = True, None
        specials = {token: added for token, added in backend.get_added_tokens_decoder().items() if added.special}
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    f"{_OPEN}{token}{_CLOSE}", lstrip=old.lstrip, rstrip=old.rstrip, normalized=old.normalized
                )
                for token, old in specials.items()
            ]
        )
        true_ids = np.arange(self._encoder.size + len(specials))
        true_ids[[backend.token_to_id(f"{_OPEN}{token}{_CLOSE}") for token in specials]] = list(specials)
        return backend, true_ids.astype(id_dtype(self._encoder.size - 1))

    @cached_property
    def _template(self) -> Any:
        """Compiled in a sandbox, with the options and helpers that transformers gives a template."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
            value, ensure_ascii=ensure_ascii, **style
        )
        sandbox.filters["generation"] = lambda text: f"{_BEGIN}{text}{_END}"
        names = {"raise_exception": refuse, "strftime_now": _TEMPLATE_DATE.strftime, **self._names}
        source = _GENERATION_TAGS.sub(
            lambda tag: f"{tag[1]}{'endfilter' if tag[2] else 'filter generation'}{tag[3]}", self._source
        )
        try:
            return sandbox.from_string(source, names)
        except TemplateError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error}") from None


def _as_transformers_has_it(tokenizer: HuggingFaceTokenizer) -> tuple[Encoder, dict[str, str]]:
    """The encoder and the named tokens that `apply_chat_template` would use, as the model will meet them at inference.

    For some models transformers builds its own pre-tokenizer in place of the file's: SmolLM2 loses its digit splitting.
    """
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ConfigError(
            "A source holds chats, which need transformers. Install raypipe's `transformers` extra."
        ) from None
    if not tokenizer.files.settings.keys() & {"tokenizer_class", "model_type"}:
        return tokenizer.encoder, tokenizer.named_tokens
    with tempfile.TemporaryDirectory() as folder:
        for name, content in tokenizer.files.contents.items():
            Path(folder, name).write_bytes(content)
        try:
            theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (ValueError, OSError):  # It wants code or files that only the model's own repository has.
            return tokenizer.encoder, tokenizer.named_tokens
    encoder = load_encoder(theirs.backend_tokenizer.to_str(), tokenizer.files.name)
    return encoder, theirs.special_tokens_map | tokenizer.named_tokens


def _as_messages(conversation: Any) -> list[Message]:
    """In the usual spelling, also where the data has ShareGPT's."""
    if not isinstance(conversation, list | None):
        raise _UnusableError("has no list of messages.")
    messages = []
    for number, message in enumerate(conversation or []):
        if isinstance(message, dict) and "role" not in message and isinstance(speaker := message.get("from"), str):
            message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise _UnusableError(f"has a message (number {number}) that is no object with a role.")
        # Tables cannot tell a null from a missing key, and many templates fail on either.
        messages.append(message if message.get("content") is not None else message | {"content": ""})
    return messages
