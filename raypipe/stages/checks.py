"""Checks, before the first step, that a source's records suit the tokenizer and the other settings."""

from raypipe.errors import ConfigError
from raypipe.formats.records import KIND_NAMES, PAIR_KINDS
from raypipe.sources.source import Source
from raypipe.stages.doubts import try_first_records
from raypipe.stages.metadata import EXAMPLE_KINDS, TOKEN_KINDS, Metadata
from raypipe.tokenize.huggingface import HuggingFaceTokenizer


def check_source(metadata: Metadata, source: Source) -> None:
    _check_tokenizer(metadata, source)
    _check_encoding(metadata, source)
    if source.kind in PAIR_KINDS:
        _check_pairs(metadata, source)
    if source.kind in EXAMPLE_KINDS and metadata.config.strategy == "concat" and metadata.overlong(source) != "split":
        raise ConfigError(
            f"packing.strategy concat would cut the examples of source {source.name!r} between rows. "
            "Use best_fit, or allow it with `overlong: split` on the source."
        )
    try_first_records(metadata, source)


def _check_encoding(metadata: Metadata, source: Source) -> None:
    config = source.config
    if config.train_on != "replies" and source.kind not in EXAMPLE_KINDS:
        raise ConfigError(f"Source {source.name!r} sets train_on, but holds no chats or completions. Remove it.")
    if config.shifted_labels is not None and all(
        "labels" not in (source.output or one).columns for one in source.shards
    ):
        raise ConfigError(f"Source {source.name!r} sets shifted_labels, but has no column of labels. Remove it.")
    if config.special_tokens and source.kind in TOKEN_KINDS:
        raise ConfigError(f"Source {source.name!r} sets special_tokens, but holds token ids and no text. Remove it.")
    if config.special_tokens not in (None, "text"):
        if not isinstance(metadata.tokenizer, HuggingFaceTokenizer):
            raise ConfigError(
                f"Source {source.name!r} sets special_tokens to parse some, but only the special tokens of a tokenizer "
                "of type huggingface have a spelling. Remove it."
            )
        metadata.tokenizer.parsed_tokens(config.special_tokens, in_examples=False)  # It refuses an unknown token.
    held = f"but holds {KIND_NAMES[source.kind]}"
    if config.ignore and source.kind not in EXAMPLE_KINDS:
        raise ConfigError(f"Source {source.name!r} sets ignore, {held}, of which nothing is left out. Remove it.")
    if config.chat is not None and source.kind not in EXAMPLE_KINDS:
        raise ConfigError(f"Source {source.name!r} sets chat, {held} and no prompts. Remove it.")
    if config.chat is False and metadata.is_chat(source):
        raise ConfigError(f"Source {source.name!r} sets chat to false, {held}, which need a template. Remove it.")
    if config.empty_replies and not metadata.is_chat(source):
        raise ConfigError(f"Source {source.name!r} sets empty_replies, {held} and no chats. Remove it.")
    if config.roles and (source.kind == "alpaca" or not metadata.is_chat(source)):
        raise ConfigError(f"Source {source.name!r} sets roles, {held}, which have no speakers. Remove it.")


def _check_pairs(metadata: Metadata, source: Source) -> None:
    held = f"Source {source.name!r} holds preference pairs"
    for other in metadata.sources:
        if other.kind not in PAIR_KINDS:
            raise ConfigError(
                f"{held}, but {other.name!r} holds {KIND_NAMES[other.kind]}. A batch has pairs alone, so give each a "
                "pipeline of its own."
            )
    if metadata.config.strategy == "concat":
        raise ConfigError(f"{held}, which packing.strategy concat would cut between rows. Use best_fit.")
    if metadata.overlong(source) == "split":
        raise ConfigError(f"{held}, which cannot be split. Set overlong to drop, truncate or error.")
    if source.config.keep_per_token:
        raise ConfigError(f"{held}, and one list cannot serve both sides. Remove keep_per_token.")


def _check_tokenizer(metadata: Metadata, source: Source) -> None:
    tokenizer, config = metadata.tokenizer, metadata.config.tokenizer
    if source.kind in TOKEN_KINDS or metadata.is_chat(source):
        return
    if not (tokenizer and config):
        raise ConfigError(f"Source {source.name!r} holds text, so a tokenizer is required. Set tokenizer.path or type.")
    if isinstance(tokenizer, HuggingFaceTokenizer):
        if config.add_eos and tokenizer.eos_id is None:
            raise ConfigError(
                f"tokenizer.add_eos needs an EOS, and the files of {config.path} name none. Set tokenizer.eos_token "
                f"(its special tokens include {list(tokenizer.encoder.specials)[:8]}), or set add_eos to false."
            )
        if config.add_bos and tokenizer.bos_id is None:
            raise ConfigError(
                f"tokenizer.add_bos needs a BOS, and the files of {config.path} name none. Set it to false."
            )
