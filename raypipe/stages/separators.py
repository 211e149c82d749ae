"""Refusing text files that hold many documents, where the source would read each file as one."""

import json
import re
from contextlib import suppress
from functools import partial
from itertools import islice

from raypipe.errors import DataError, UnclearError
from raypipe.formats.text import TextReader
from raypipe.sources.source import Source
from raypipe.storage.compression import find_codec, open_stream
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer

_USUAL_MARK = "<|endoftext|>"
"""Published corpora such as TinyStories use it, whatever tokenizer they are read with."""
_FILES, _FILE_BYTES = 8, 2**20


def refuse_joined_documents(source: Source, tokenizer: Tokenizer | None) -> None:
    """Looks for the spelling of EOS between documents, in the source's first files."""
    config = source.config
    if config.separator or config.special_tokens or config.transform:
        return
    marks = [_USUAL_MARK]
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.eos_id is not None:
        marks.append(tokenizer.spell(tokenizer.eos_id))
    texts = (shard for shard in source.shards if shard.format in TextReader.names and not shard.is_blocked)
    for shard in islice(texts, _FILES):
        text = ""
        with suppress(DataError), open_stream(shard.file, find_codec(shard.file), buffer_size=2**16) as stream:
            text = stream.read(_FILE_BYTES).decode(errors="replace")
        for mark in filter(partial(_parts_documents, text), marks):
            raise UnclearError(
                f"{shard.file} spells {mark!r} between documents, but would be read as one document, with that as "
                f"ordinary text. On the source, set `separator: {json.dumps(mark)}`. If the file is one document, "
                "set `special_tokens: text`.",
                separator=mark,
            )


def _parts_documents(text: str, mark: str) -> bool:
    """Prose that mentions a mark has it in quotes, or once in the middle of a line."""
    between = list(re.finditer(rf"(?<![`'\"]){re.escape(mark)}(?=\s*\S)", text.strip().removeprefix(mark)))
    neighbours = [found.string[found.start() - 1] + found.string[found.end()] for found in between]
    return len(between) > 1 or any(not re.fullmatch(r" [ .,;:]", around) for around in neighbours)
