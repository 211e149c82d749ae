"""What every tokenizer does, given a way to encode and decode plain text."""

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from raypipe.errors import ConfigError, DataError, SampleError
from raypipe.util.arrays import Array, as_type, gather, id_dtype, run_of, string_array, string_bytes
from raypipe.util.digest import digest
from raypipe.util.documents import Documents

_BATCH_BYTES = 2**20
"""The text for one call of an encoder. Its working memory is many times its input, and is fastest when it is reused."""


class Tokenizer(ABC):
    """Turns text into ids and back. Get one from `load_tokenizer`, `fit_tokenizer` or `Pipeline.tokenizer`.

    Text that spells a special token is encoded as ordinary text.
    """

    file_name: ClassVar[str | None] = None
    """What the vocabulary is called inside a folder. None for the kinds that store nothing."""

    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    unk_id: int | None = None
    opening: tuple[int, ...] = ()
    """The ids that the tokenizer's own template puts before every text, as Llama's BOS."""
    closing: tuple[int, ...] = ()
    chat_template: str | None = None
    is_bert = False
    needs_bos = False
    """Whether a pipeline adds BOS where `tokenizer.add_bos` is not set."""

    @abstractmethod
    def __len__(self) -> int:
        """The size of the vocabulary: every id is below it."""

    def encode(self, text: str, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        """Returns the ids of a text, with the tokens that the tokenizer itself puts around every text.

        `add_bos` and `add_eos` add BOS and EOS, unless the ids have them already or the tokenizer has none.
        """
        ids = self._encode_one(text) if isinstance(text, str) else None
        if ids is None:
            ids = self._encode(to_strings([text]))[0].tolist()
        before, after = self.affixes(add_bos, add_eos)
        has_bos = not self.opening and ids[:1] == before
        has_eos = not self.closing and ids[-1:] == after
        return ([] if has_bos else before) + ids + ([] if has_eos else after)

    def decode(self, ids: Iterable[int], stop_at_eos: bool = True) -> str:
        """Returns the text of ids, without BOS, EOS and PAD. With `stop_at_eos`, the text ends at the first EOS.

        If BOS and EOS are the same id, that id counts as BOS when it comes first.
        """
        kept = list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
        left_out = {self.bos_id, self.eos_id, self.pad_id}.intersection(kept)
        if stop_at_eos and (eos := self.eos_id) in left_out and eos in kept[(start := int(kept[0] == self.bos_id)) :]:
            del kept[kept.index(eos, start) :]
        if kept and (min(kept) < 0 or max(kept) >= len(self)):
            position, token = next(each for each in enumerate(kept) if not 0 <= each[1] < len(self))
            raise DataError(f"Id {token} at position {position} is outside the vocabulary of {len(self)}.")
        return self.decode_plain(list(filterfalse(left_out.__contains__, kept)) if left_out else kept)

    def validate_corpus(self, texts: Iterable[str]) -> None:
        """Raises a `DataError` that names the first text, and the place in it, that cannot be encoded."""
        for first, batch in batches_of(texts):
            try:
                self.encode_plain(batch)
            except SampleError as error:
                raise DataError(str(SampleError(first + error.index, error.reason))) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vocabulary to a `.json` file, or into a folder under its usual name."""
        if self.file_name:
            target = vocabulary_file(path, self.file_name)
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                for name, content in self._files(target.name).items():
                    unfinished = target.with_name(f".{name}.{os.getpid()}")
                    unfinished.write_text(content, "utf-8")
                    unfinished.replace(target.with_name(name))
            except OSError as error:
                raise ConfigError(f"The tokenizer cannot be saved at {target}: {error.strerror}.") from error

    def encode_plain(self, texts: pa.Array) -> Documents:
        """Encodes an Arrow array of type `large_string`, and adds no special tokens. A null is an empty text."""
        offsets = string_bytes(texts)[1]
        starts = np.unique(run_of(offsets[:-1], np.arange(_BATCH_BYTES, offsets[-1], _BATCH_BYTES))).tolist()
        dtype, parts = id_dtype(len(self) - 1), []
        for start, stop in zip([0, *starts], [*starts, len(texts)]):
            batch = texts[start:stop]
            try:
                ids, lengths = self._encode(batch.fill_null("") if batch.null_count else batch)
            except SampleError as error:
                raise SampleError(start + error.index, error.reason) from None
            parts.append(Documents.of(as_type(ids, dtype), lengths))
        return Documents.join(parts)

    def count_token_bytes(self) -> Array:
        """Returns for each id the number of UTF-8 bytes that it stands for. A special token has 0."""
        return np.array([len(self.decode([token], stop_at_eos=False).encode()) for token in range(len(self))])

    def adds_bos(self, setting: bool | None) -> bool:
        """Returns whether a pipeline adds BOS to each text, given the value of its setting `tokenizer.add_bos`."""
        return self.needs_bos if setting is None else setting

    def affixes(self, add_bos: bool, add_eos: bool) -> tuple[list[int], list[int]]:
        """Returns the ids that `encode` puts before a text, and those that it puts after it."""
        bos = [self.bos_id] if add_bos and self.bos_id is not None and self.bos_id not in self.opening else []
        eos = [self.eos_id] if add_eos and self.eos_id is not None and self.eos_id not in self.closing else []
        return [*bos, *self.opening], [*self.closing, *eos]

    def frame(self, texts: Documents, add_bos: bool, add_eos: bool, closed: Array | None = None) -> Documents:
        """Puts the ids of `affixes` around each encoded text, without repeating a BOS or EOS that the text has.

        `closed` is for texts that spell their own special tokens. It tells which of them have the closing ids already.
        """
        before, after = self.affixes(add_bos, add_eos)
        if not before and not after:
            return texts
        size, filled = len(texts.tokens), texts.lengths > 0
        tokens = np.concatenate([texts.tokens, np.array(before + after, texts.tokens.dtype)])
        has_bos: Array
        if closed is None:
            has_bos = filled & np.isin(tokens[texts.offsets[:-1]], [] if self.opening else before)
            has_eos = filled & np.isin(tokens[texts.offsets[1:] - 1], [] if self.closing else after)
        else:
            opened = filled & np.isin(tokens[texts.offsets[:-1]], before[:1])
            has_bos, has_eos = len(before) * opened, len(after) * closed
        starts = np.column_stack([size + has_bos, texts.offsets[:-1], np.full(len(texts), size + len(before))])
        lengths = np.column_stack([len(before) - has_bos, texts.lengths, len(after) - has_eos])
        return Documents.of(gather(tokens, starts.ravel(), lengths.ravel()), lengths.sum(axis=1))

    @cached_property
    def fingerprint(self) -> str:
        """A string that is equal for tokenizers that give the same ids, however their files are laid out.

        A loader's state stores it. It has two parts, with a dot between them. States of versions 1 and 2 have only the
        first, so that part must never change. Whatever else decides the ids belongs in the second.
        """
        outline = digest(self._identity(), *self._identity_ids(), self.opening, self.closing)
        return f"{outline}.{digest(self._details())[:8]}"

    def _encode_one(self, text: str) -> list[int] | None:
        """Gives the ids of one text if there is a quicker way to them than `_encode`, and otherwise None."""
        return None

    def _identity_ids(self) -> tuple[int | None, ...]:
        return self.bos_id, self.eos_id, self.unk_id

    def _details(self) -> Any:
        """What decides the ids beyond `_identity`."""
        return None

    @abstractmethod
    def decode_plain(self, ids: list[int]) -> str:
        """Returns the text of all the ids, with special tokens spelt out where they have a spelling."""

    @abstractmethod
    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        """Gives all ids end to end, and how many each text has."""

    @abstractmethod
    def _identity(self) -> Any: ...

    def _files(self, name: str) -> dict[str, str]:
        return {}


def vocabulary_file(path: str | os.PathLike[str], *names: str) -> Path:
    """`path` if it is a file's; else the first name that exists in that folder, or the first of all."""
    path = Path(path).expanduser()
    if path.is_file() or (path.suffix.lower() == ".json" and not path.is_dir()):
        return path
    return next((path / name for name in names if (path / name).is_file()), path / names[0])


def read_vocabulary(path: str | None, *names: str) -> tuple[Path, bytes]:
    file = vocabulary_file(path, *names) if path else None
    if file is None or not file.is_file():
        raise ConfigError(
            f"{f'There is no vocabulary at {file} yet' if file else 'tokenizer.path is not set'}. Fit one with "
            "`raypipe.fit_tokenizer(config, texts)` or `raypipe prepare`, which save it at tokenizer.path."
        )
    return file, file.read_bytes()


def to_strings(texts: Sequence[str]) -> pa.Array:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise SampleError(index, f"is a {type(text).__name__}, not a string.")
    try:
        return string_array(texts)
    except UnicodeEncodeError as error:
        raise SampleError(texts.index(error.object), f"has a lone surrogate at character {error.start}.") from None


def batches_of(texts: Iterable[str]) -> Iterator[tuple[int, pa.Array]]:
    """Yields a corpus of any size in batches, each with the number of its first text."""
    if isinstance(texts, str):
        texts = [texts]
    first, size, batch = 0, 0, []
    try:
        for text in texts:
            batch.append(text)
            size += 64 + (len(text) if isinstance(text, str) else 0)
            if size >= _BATCH_BYTES:
                yield first, to_strings(batch)
                first, size, batch = first + len(batch), 0, []
        yield first, to_strings(batch)
    except SampleError as error:
        raise DataError(str(SampleError(first + error.index, error.reason))) from None
