"""Making the tokenizer that a config describes."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from raypipe.config import TokenizerConfig
from raypipe.config.tokenizer import is_jinja
from raypipe.errors import ConfigError
from raypipe.tokenize.base import Tokenizer, vocabulary_file
from raypipe.tokenize.bpe import FILE_NAMES, BpeTokenizer
from raypipe.tokenize.byte import ByteTokenizer
from raypipe.tokenize.char import CharTokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.model_files import ModelFiles
from raypipe.tokenize.pretokenized import PretokenizedTokenizer


class TokenizerObject(Protocol):
    """A tokenizer of transformers or of `tokenizers`."""

    def get_vocab(self) -> dict[str, int]: ...


TokenizerLike = TokenizerConfig | Mapping[str, Any] | str | PathLike[str] | TokenizerObject


def load_tokenizer(config: TokenizerLike) -> Tokenizer:
    """Loads a tokenizer from a config's `tokenizer` section, a name on the hub, a path or a tokenizer object."""
    config = TokenizerConfig.of(config)
    match config.type:
        case "huggingface":
            template = _read_template(config.chat_template_file) if config.chat_template_file else config.chat_template
            files = ModelFiles.find(config.path or "", config.revision)
            return HuggingFaceTokenizer(files, config.eos_token, template, config.add_bos)
        case "bpe":
            return BpeTokenizer.load(config)
        case "char":
            return CharTokenizer.load(config.path)
        case "byte":
            return ByteTokenizer(config.add_special_tokens)
        case "pretokenized":
            return PretokenizedTokenizer(config)


def _read_template(path: str) -> str:
    try:
        template = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "It is not UTF-8"
        raise ConfigError(f"tokenizer.chat_template_file {path} cannot be read: {reason}.") from None
    if not template.strip():
        raise ConfigError(f"tokenizer.chat_template_file {path} is empty.")
    if not is_jinja(template):
        raise ConfigError(f"tokenizer.chat_template_file {path} holds no Jinja template: it has no {{{{ or {{%.")
    return template


def fit_tokenizer(config: TokenizerLike, texts: Iterable[str]) -> Tokenizer:
    """Learn a vocabulary in one pass over `texts`, and save it at the config's `path` if it has one.

    `byte` and `pretokenized` have nothing to learn, and are returned as they are.
    """
    config = TokenizerConfig.of(config)
    tokenizer: Tokenizer
    match config.type:
        case "huggingface":
            raise ConfigError(
                "A huggingface tokenizer is already fitted. Set tokenizer.type to bpe or char to fit one."
            )
        case "bpe":
            tokenizer = BpeTokenizer.fit(texts, config)
        case "char":
            tokenizer = CharTokenizer.fit(texts, config.include_unknown)
        case _:
            return load_tokenizer(config)
    if config.path:
        tokenizer.save(config.path)
    return tokenizer


def needs_fitting(config: TokenizerConfig) -> bool:
    names = {"bpe": FILE_NAMES, "char": (CharTokenizer.file_name,)}.get(config.type)
    return bool(names and config.path and not vocabulary_file(config.path, *names).is_file())
