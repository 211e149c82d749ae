"""One encoder for each form of record. It turns a source's records into documents, and tells what they are like."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import pyarrow as pa

from raypipe.chat.encoder import ChatEncoder, Form
from raypipe.chat.messages import check_speakers
from raypipe.chat.records import as_turns, columns_to_encode, plain_prompts, read_chat
from raypipe.chat.unusable import naming_sample
from raypipe.config import Config, ObjectiveConfig, TokenizerConfig
from raypipe.errors import ConfigError
from raypipe.formats.tables.outlines import with_messages
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.inputs import InputEncoder
from raypipe.tokenize.texts import TextEncoder
from raypipe.util.documents import NO_TARGET, Documents

PLAIN_KINDS = ("text", "completions", "alpaca", "pairs", "texts", "text_lists")
"""The kinds of source whose columns hold plain text, and not JSON or ids."""
_MAIN_COLUMNS = {
    "messages": ("messages",),
    "completions": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "pairs": ("prompt", "chosen", "rejected"),
    "chat_pairs": ("prompt", "chosen", "rejected"),
}
"""An encoder is given these columns even where they hold only nulls."""


@dataclass(frozen=True)
class RecordEncoder:
    source: Source
    tokenizer: Tokenizer | None
    config: TokenizerConfig | None
    chat: ChatEncoder | None
    objective: ObjectiveConfig

    tokenizes: ClassVar[bool] = True
    """Whether the records hold text. Otherwise they are documents as soon as they are read."""
    is_chunks: ClassVar[bool] = False
    """Whether the records are arbitrary cuts of a token file, each of which fills a row."""
    has_examples: ClassVar[bool] = False
    """Whether each record is an example, and no mere run of text. It is split between rows only on request."""
    is_chat: ClassVar[bool] = False
    """Whether the records go through the chat template."""

    def encode(self, batch: pa.RecordBatch) -> Documents:
        """Gives a document for each record. Where a record may give several, the column `RECORD_INDEX` tells which."""
        raise TypeError(f"Source {self.source.name!r} holds no text.")

    def check(self, batch: pa.RecordBatch) -> None:
        """Raises those errors of `encode` that can be found without a tokenizer."""

    @property
    def closing(self) -> int:
        """How many tokens close each document, and stay when it is truncated."""
        return 0

    @property
    def ending_bos(self) -> int:
        """The BOS that ends the documents, if they open with one and have no EOS. Otherwise it is `NO_TARGET`."""
        if self.source.config.bos_id is not None:
            return self.source.config.bos_id
        if self.is_chunks or self.has_examples or not (self.tokenizer and self.config):
            return NO_TARGET
        before, after = self.tokenizer.affixes(self.tokenizer.adds_bos(self.config.add_bos), self.config.add_eos)
        return before[0] if before[:1] == [self.tokenizer.bos_id] and not after else NO_TARGET

    @cached_property
    def inputs(self) -> InputEncoder:
        assert self.tokenizer
        assert self.config
        return InputEncoder(self.tokenizer, self.config, self.source.config)

    @property
    def _texts(self) -> TextEncoder:
        assert self.tokenizer
        assert self.config
        return TextEncoder(self.tokenizer, self.config, self.source.config)

    def _columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return columns_to_encode(batch, _MAIN_COLUMNS[self.source.kind], self.source.config)


class StoredIds(RecordEncoder):
    tokenizes = False


class Chunks(StoredIds):
    is_chunks = True


class Texts(RecordEncoder):
    def encode(self, batch: pa.RecordBatch) -> Documents:
        return self._texts.encode_texts(batch["text"])

    @property
    def closing(self) -> int:
        return len(self.tokenizer.closing) if self.tokenizer else 0


class Inputs(RecordEncoder):
    """Texts that a model reads whole, encoded as transformers encodes them."""

    has_examples = True

    def check_room(self, config: Config, texts: int) -> None:
        if min(config.packing.lengths) < (needed := self.inputs.template(texts).size + texts):
            raise ConfigError(
                f"packing.seq_len leaves no room beside the tokenizer's own tokens. Set {needed} or more."
            )


class Completions(RecordEncoder):
    """Prompts with completions, and Alpaca's records, where no chat template renders them."""

    has_examples = True
    needs_completion: ClassVar[bool] = True
    """Whether a record with an empty completion is empty."""

    def encode(self, batch: pa.RecordBatch) -> Documents:
        batch = self._columns(batch)
        completions = batch["output" if "output" in batch.column_names else "completion"]
        return self._texts.encode_completions(
            plain_prompts(batch, self.source.config), completions, self.needs_completion
        )

    def check(self, batch: pa.RecordBatch) -> None:
        plain_prompts(self._columns(batch), self.source.config)


class Chats(RecordEncoder):
    has_examples = is_chat = True
    form: ClassVar[Form] = "replies"

    def encode(self, batch: pa.RecordBatch) -> Documents:
        assert self.chat
        return self.chat.encode(self._columns(batch), self.source.config, self.form)

    def check(self, batch: pa.RecordBatch) -> None:
        for index, record in enumerate(self._columns(batch).to_pylist()):
            with naming_sample(index):
                chat = read_chat({"completion": record.get("chosen"), **with_messages(record)}, self.source.config)
                check_speakers(chat.messages, "")

    def _columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = super()._columns(batch)
        return as_turns(columns) if self.source.kind in PLAIN_KINDS else columns


def is_chat(source: Source, tokenizer: Tokenizer | None) -> bool:
    """Tells whether a source's examples go through the chat template. Alpaca's do wherever there is one."""
    if source.kind == "messages" or source.config.chat is not None:
        return source.kind == "messages" or bool(source.config.chat)
    return source.kind == "alpaca" and bool(tokenizer and tokenizer.chat_template)
