"""Opening a pipeline: its sources, its tokenizer, and the checks that come before the first step."""

from collections.abc import Callable
from dataclasses import replace
from statistics import mode

from raypipe.chat.encoder import ChatEncoder
from raypipe.config import Config, OrderConfig
from raypipe.errors import ConfigError, OnFault, refuse
from raypipe.formats.records import ReadSettings
from raypipe.objectives.classification import check_stored_classes
from raypipe.sources.counting import Counting, Workers
from raypipe.sources.estimate import Status, show_counting
from raypipe.sources.source import Source, check_blocklists, open_source
from raypipe.stages.checks import check_source
from raypipe.stages.guarding import find_held_out
from raypipe.stages.keeping import merge_kept
from raypipe.stages.metadata import Metadata
from raypipe.stages.separators import refuse_joined_documents
from raypipe.stages.trial import try_selection
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.kinds import load_tokenizer

_MOST_ADDED_TOKENS = 1024


def without_order(config: Config) -> Config:
    """Gives the config without its order, but for the seed, with which a transform is tried."""
    return config.model_copy(update={"order": OrderConfig(seed=config.order.seed)})


def open_sources(
    config: Config,
    workers: Workers | None = None,
    tell: Callable[[Status], object] | None = None,
    count_all: bool = False,
) -> list[Source]:
    """`tell` hears how slow counting goes. By default that is shown here."""
    with show_counting() as show:
        counting = Counting(tell or show, workers)
        sources = [
            open_source(ReadSettings.of(config, source), refuse, counting, count_all) for source in config.sources
        ]
    check_blocklists(sources)
    return [try_selection(source, config) for source in sources]


def read_metadata(
    config: Config,
    workers: Workers | None = None,
    tell: Callable[[Status], object] | None = None,
    count_all: bool = False,
) -> Metadata:
    return complete_metadata(config, open_sources(config, workers, tell, count_all))


def complete_metadata(config: Config, sources: list[Source], on_fault: OnFault = refuse) -> Metadata:
    tokenizer = load_tokenizer(config.tokenizer) if config.tokenizer else None
    variables = config.tokenizer and config.tokenizer.chat_template_kwargs
    if variables and not (tokenizer and tokenizer.chat_template):
        raise ConfigError(
            "tokenizer.chat_template_kwargs is set, but the tokenizer has no chat template. "
            "Remove it, or set tokenizer.chat_template or chat_template_file."
        )
    metadata = Metadata(without_order(config), sources, tokenizer, None, merge_kept(sources))
    if any(metadata.encoder(source).is_chat for source in sources):
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            raise ConfigError(
                "A source holds chats, which need a tokenizer of type huggingface. Set `tokenizer` to a model's name "
                "or folder."
            )
        metadata = replace(metadata, chat=ChatEncoder(tokenizer, variables or {}))
    check_stored_classes(sources, config.objective.classes or {})
    for source in sources:
        refuse_joined_documents(source, tokenizer)
        check_source(metadata, source)
    _check_vocabularies(metadata, on_fault)
    return replace(metadata, held_out=find_held_out(metadata))


def _check_vocabularies(metadata: Metadata, on_fault: OnFault) -> None:
    stated = [shard for shard in metadata.shards if shard.vocab_size and shard.num_samples and not shard.is_blocked]
    commonest = mode([shard.vocab_size for shard in stated] or [None])
    stated.sort(key=lambda shard: shard.vocab_size != commonest)
    for shard in stated:
        if shard.vocab_size != stated[0].vocab_size:
            reason = (
                f"has a vocabulary of {shard.vocab_size}, but {stated[0].file} has {stated[0].vocab_size}. "
                "They come from different tokenizers."
            )
            on_fault(shard.file.fault(reason), shard.file.url)
    if (
        stated
        and metadata.tokenizer
        and abs(len(metadata.tokenizer) - (stated[0].vocab_size or 0)) > _MOST_ADDED_TOKENS
    ):
        reason = (
            f"has a vocabulary of {stated[0].vocab_size}, but the tokenizer has {len(metadata.tokenizer)}, so another "
            "tokenizer made it. Name that one. If no source holds text, you may also leave the tokenizer out."
        )
        on_fault(stated[0].file.fault(reason), stated[0].file.url)
    # A header's own vocabulary is no limit on ids: llmq leaves added tokens out of it.
    limit = len(metadata.tokenizer) if metadata.tokenizer else None
    for shard, source in zip(metadata.shards, metadata.source_numbers):
        # Where records are left out, the one with that id may be among them.
        if (found := shard.extreme_id) is None or metadata.config.sources[source].selects:
            continue
        if found < 0:
            reason = f"holds the negative token id {found} in column {shard.columns['tokens']!r}."
        elif limit and found >= limit:
            reason = f"holds the token id {found}, beyond the tokenizer's vocabulary of {limit}. "
            reason += "Use the tokenizer that made it."
        else:
            continue
        on_fault(shard.file.fault(reason), shard.file.url)
