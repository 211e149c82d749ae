"""A tokenizer of transformers or `tokenizers` that is given in place of a path."""

import json
import tempfile
from pathlib import Path
from typing import Any

from raypipe.errors import ConfigError
from raypipe.util.digest import digest, digest_bytes


class TokenizerSnapshot(str):
    """The files that describe such an object as it was when it was given, by their names.

    Its text stands for it in messages and in dumps of a config, and is the same only for the same files.
    """

    contents: dict[str, bytes]


def is_tokenizer_object(value: object) -> bool:
    return hasattr(value, "get_vocab") and (hasattr(value, "save_pretrained") or hasattr(value, "to_str"))


def take_snapshot(tokenizer: Any) -> TokenizerSnapshot:
    name = type(tokenizer).__name__
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise ConfigError(
            f"The tokenizer is a {name}, which does not run on the `tokenizers` library. Load the model's "
            "tokenizer.json with `transformers.PreTrainedTokenizerFast.from_pretrained`, or give the model's name."
        )
    try:
        contents = {"tokenizer.json": backend.to_str().encode()}
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(
            f"The tokenizer cannot be sent to workers: {error}. Replace its parts that are written in Python with "
            "those of `tokenizers`, or do their work in the source's transform."
        ) from None
    if backend is not tokenizer:
        contents = _model_config(tokenizer.name_or_path) | _saved_files(tokenizer) | contents
    snapshot = TokenizerSnapshot(f"<{name} {digest({file: digest_bytes(data) for file, data in contents.items()})}>")
    snapshot.contents = contents
    return snapshot


def _saved_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = [file for pattern in ("tokenizer_config.json", "*.jinja") for file in Path(folder).rglob(pattern)]
        saved = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    # `save_pretrained` leaves out what the tokenizer's class decides, as BERT's does that there are token types.
    config = json.loads(saved["tokenizer_config.json"]) | {"model_input_names": tokenizer.model_input_names}
    saved["tokenizer_config.json"] = json.dumps(config).encode()
    return saved | {"special_tokens_map.json": json.dumps(tokenizer.special_tokens_map).encode()}


def _model_config(origin: str) -> dict[str, bytes]:
    """The `config.json` where the tokenizer was loaded from, which tells whether the model can take packed batches."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = Path(origin, "config.json") if Path(origin).is_dir() else try_to_load_from_cache(origin, "config.json")
        return {"config.json": Path(found).read_bytes()} if origin and isinstance(found, str | Path) else {}
    except (OSError, ValueError):
        return {}
