"""The tokenizer as transformers builds it, which is how the model will meet it at inference.

For some models transformers replaces the pre-tokenizer of `tokenizer.json`: SmolLM2 loses its splitting of digits.
"""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from raypipe.tokenize.encoder import Encoder, load_encoder
from raypipe.tokenize.model_files import TOKENIZER, ModelFiles
from raypipe.util import cache
from raypipe.util.digest import digest_bytes


class InferenceTokenizer(NamedTuple):
    encoder: Encoder
    named_tokens: dict[str, str]
    """The special tokens by the names that chat templates use, such as `eos_token`."""
    class_name: str | None = None
    """The class that transformers chose, or None if transformers cannot build this tokenizer."""
    takes_token_types: bool = False
    """Whether `token_type_ids` are among the model's inputs."""


def build_with_transformers(files: ModelFiles) -> InferenceTokenizer | None:
    """Gives None if the files name no class of tokenizer, or one that needs other code or files."""
    if files.is_object:
        encoder, names = load_encoder(files.contents[TOKENIZER], files.name), files.parsed("special_tokens_map.json")
        takes_token_types = "token_type_ids" in files.settings.get("model_input_names", ())
        return InferenceTokenizer(encoder, names, files.settings.get("tokenizer_class"), takes_token_types)
    if not files.settings.keys() & {"tokenizer_class", "model_type"}:
        return None
    return _build(files.name, *files.contents.items())


@lru_cache(4)
def _build(name: str, *files: tuple[str, bytes]) -> InferenceTokenizer | None:
    """The result is kept on disk, because importing transformers takes seconds."""
    digests = {file_name: digest_bytes(content) for file_name, content in files}
    key = ["built by transformers", version("transformers"), version("tokenizers"), name, digests]
    if not (built := cache.cached(key, lambda: _describe_built(name, files))):
        return None
    content, *details = built
    return InferenceTokenizer(load_encoder(content, name), *details)


def _describe_built(name: str, files: tuple[tuple[str, bytes], ...]) -> list[Any] | None:
    """Gives the text of the `tokenizer.json`, and then the other fields of an `InferenceTokenizer`."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for file_name, content in files:
            Path(folder, file_name).parent.mkdir(exist_ok=True)
            Path(folder, file_name).write_bytes(content)
        try:
            built = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **_named_config(folder, name))
        except (ValueError, OSError, ImportError):
            return None
    if not hasattr(built, "backend_tokenizer"):
        return None
    takes_token_types = "token_type_ids" in built.model_input_names
    return [built.backend_tokenizer.to_str(), built.special_tokens_map, type(built).__name__, takes_token_types]


def _named_config(folder: str, name: str) -> Mapping[str, Any]:
    """transformers chooses the class of some tokenizers by their hub name, which it reads from the model's config."""
    from transformers import AutoConfig

    with suppress(ValueError, OSError):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = name
        return {"config": config}
    return {}
