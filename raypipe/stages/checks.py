"""Checks, before the first step, that a source's records suit the tokenizer and the other settings."""

from raypipe.errors import ConfigError
from raypipe.formats.records import KIND_NAMES
from raypipe.formats.tables.roles import GRADE_COLUMNS
from raypipe.objectives.encoders import Inputs, RecordEncoder
from raypipe.sources.source import Source
from raypipe.stages.doubts import try_first_records
from raypipe.stages.metadata import Metadata
from raypipe.tokenize.huggingface import HuggingFaceTokenizer


def check_source(metadata: Metadata, source: Source) -> None:
    encoder = metadata.encoder(source)
    if encoder.tokenizes and not encoder.is_chat:
        _check_tokenizer(encoder)
    _refuse_idle_settings(encoder)
    metadata.objective.check(metadata.config, encoder, metadata.overlong(source))
    try_first_records(metadata, source)


def _refuse_idle_settings(encoder: RecordEncoder) -> None:
    """A setting that cannot apply to what a source holds shows that the user expects other data."""
    source, config, tokenizer = encoder.source, encoder.source.config, encoder.tokenizer
    has_turns = encoder.has_examples and not isinstance(encoder, Inputs)
    held, parses = f"but holds {KIND_NAMES[source.kind]}", config.special_tokens not in (None, "text")
    is_unlabelled = config.shifted_labels is not None and all(
        "labels" not in (source.output or shard).columns for shard in source.shards
    )
    ignored = set(config.ignore).difference(GRADE_COLUMNS if config.texts else ())
    idle = {
        "train_on, but holds no chats or completions": config.train_on != "replies" and not encoder.has_examples,
        "shifted_labels, but has no column of labels": is_unlabelled,
        "special_tokens, but holds token ids and no text": config.special_tokens and not encoder.tokenizes,
        "special_tokens to parse some, but only a tokenizer of type huggingface can spell its special tokens": (
            parses and not isinstance(tokenizer, HuggingFaceTokenizer)
        ),
        f"ignore, {held}, of which nothing is left out": ignored and not has_turns,
        f"chat, {held} and no prompts": config.chat is not None and not has_turns,
        f"chat to false, {held}, which need a template": config.chat is False and encoder.is_chat,
        f"empty_replies, {held} and no chats": config.empty_replies and not encoder.is_chat,
        f"roles, {held}, which have no speakers": config.roles and (source.kind == "alpaca" or not encoder.is_chat),
    }
    for reason in filter(idle.get, idle):
        raise ConfigError(f"Source {source.name!r} sets {reason}. Remove it.")
    if parses and isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer.parsed_tokens(config.special_tokens, in_examples=False)  # It refuses an unknown token.


def _check_tokenizer(encoder: RecordEncoder) -> None:
    tokenizer, config = encoder.tokenizer, encoder.config
    if not (tokenizer and config):
        name = encoder.source.name
        raise ConfigError(f"Source {name!r} holds text, so a tokenizer is required. Set tokenizer.path or type.")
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
