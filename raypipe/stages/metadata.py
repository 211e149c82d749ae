"""Everything that metadata tells: the shards, the tokenizer, and the settings that depend on them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import mode

import numpy as np

from raypipe import __version__
from raypipe.config import Config, OrderConfig, Overlong
from raypipe.errors import ConfigError, OnFault, advise_skipping, refuse
from raypipe.plan.orders import PiecePlan, Plan, SamplerPlan
from raypipe.plan.samplers import ListedSampler, Sampler
from raypipe.plan.streamed import StreamedPlan
from raypipe.read.counted import is_padded
from raypipe.read.counting import Counting, Workers
from raypipe.read.estimate import Status, show_counting
from raypipe.read.shard import KIND_NAMES, PAIR_KINDS, ReadSettings, Shard
from raypipe.read.source import Generation, Source, open_source
from raypipe.stages.keeping import merge_kept
from raypipe.stages.trial import selection_rules, try_selection
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.chat import ChatEncoder
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.kinds import load_tokenizer
from raypipe.util.arrays import offsets_of
from raypipe.util.digest import digest
from raypipe.util.documents import Kept

logger = logging.getLogger(__name__)

_MOST_ADDED_TOKENS = 1024
_TOKEN_KINDS = ("tokens", "chunks")
EXAMPLE_KINDS = ("messages", "completions", "alpaca", *PAIR_KINDS)


@dataclass(frozen=True)
class Metadata:
    """All that a task needs beside its pieces. It travels once to each worker."""

    config: Config
    """Without the order, which tasks do not need and which may hold a user's object."""
    sources: list[Source]
    tokenizer: Tokenizer | None
    chat: ChatEncoder | None
    kept: tuple[Kept, ...] = ()
    """The columns that any source keeps."""

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source.shards]

    @cached_property
    def source_numbers(self) -> list[int]:
        """For each shard."""
        return [number for number, source in enumerate(self.sources) for _ in source.shards]

    @cached_property
    def shard_ranges(self) -> list[range]:
        """For each source, the numbers of its shards."""
        offsets = accumulate((len(source.shards) for source in self.sources), initial=0)
        return [range(start, stop) for start, stop in pairwise(offsets)]

    @cached_property
    def id(self) -> str:
        """Equal for two of these only if the same task gives the same block with both."""
        files = [
            [file.url, file.size, file.mtime_ns] for shard in self.shards for file in (shard.file, *shard.sidecars)
        ]
        configs = [source.config for source in self.sources]
        sources = [
            [one.model_dump(exclude={"weight", "max_passes", "name", "manifest"}), one.identity] for one in configs
        ]
        rules = [self.packing, [self.rules(source) for source in self.sources], self.tokenizer and len(self.tokenizer)]
        batch = self.config.batch
        return digest(__version__, files, sources, self.tokenizer_name, rules, batch.labels, batch.ignore_index)

    @cached_property
    def tokenizer_name(self) -> str | None:
        """Stands for all that decides the ids. None where no source is tokenized."""
        if not (self.tokenizer and self.config.tokenizer) or all(
            source.kind in _TOKEN_KINDS for source in self.sources
        ):
            return None
        return digest(self.tokenizer.fingerprint, self.config.tokenizer.add_bos, self.config.tokenizer.add_eos)

    @property
    def packing(self) -> dict[str, object]:
        return {"seq_len": self.config.packing.first_len, "strategy": self.config.strategy}

    @property
    def vocab_size(self) -> int | None:
        if self.tokenizer:
            return len(self.tokenizer)
        return max((shard.vocab_size for shard in self.shards if shard.vocab_size), default=None)

    @property
    def pad_id(self) -> int:
        pad_id = self.config.batch.pad_id
        if pad_id is None and self.tokenizer:
            pad_id = self.tokenizer.pad_id
        if pad_id is None and self.config.batch.layout == "padded":
            raise ConfigError("batch.layout padded needs a pad id, and no tokenizer gives one. Set batch.pad_id.")
        return pad_id or 0

    @property
    def has_pairs(self) -> bool:
        """All sources hold preference pairs, or none does."""
        return self.sources[0].kind in PAIR_KINDS

    @property
    def lines_a_row(self) -> int:
        """Padded, a pair is one of a step's rows but two of its batch's, each of up to `seq_len` tokens."""
        return 2 if self.has_pairs and self.config.batch.layout == "padded" else 1

    def overlong(self, source: Source) -> Overlong:
        """An example is split only where its own source asks, or where no source holds anything else."""
        shared = self.config.packing.overlong
        if source.kind in EXAMPLE_KINDS:
            only_examples = all(other.kind in EXAMPLE_KINDS for other in self.sources)
            return source.config.overlong or (shared if shared and (only_examples or shared != "split") else "error")
        return source.config.overlong or shared or ("error" if self.config.strategy == "none" else "split")

    def rules(self, source: Source) -> dict[str, object]:
        """The resolved settings, beside `packing`, that decide how a source's samples become rows."""
        if source.kind == "chunks":
            return source.config.model_dump(include={"eos_id", "bos_id", "tail"}) | self.encoding_rules(source)
        rules = {"overlong": self.overlong(source), **self.encoding_rules(source)}
        if self.has_pairs:
            rules["layout"] = self.config.batch.layout  # It decides which pairs are too long.
        if source.config.stream:
            rules |= {"stream": True, "open_files": source.config.open_files}
        return rules | {"chat_template": self.chat.fingerprint} if self.chat and self.is_chat(source) else rules

    def encoding_rules(self, source: Source) -> dict[str, object]:
        """The settings, beside the tokenizer and its template, that change a source's documents.

        One that is at its default is left out, so that a state which was saved before it existed still agrees.
        """
        rules = selection_rules(source)
        if source.config.train_on != "replies":
            rules["train_on"] = source.config.train_on
        if source.config.special_tokens == "parse":
            rules["special_tokens"] = "parse"
        if self.is_chat(source) and self.config.tokenizer and self.config.tokenizer.chat_template_kwargs:
            rules["chat_template_kwargs"] = digest(self.config.tokenizer.chat_template_kwargs)
        return rules

    @property
    def may_correct_ids(self) -> bool:
        """Whether a task could find ids that release 1 gave otherwise. False spares resuming its states a window."""
        has_pieces = isinstance(self.tokenizer, HuggingFaceTokenizer) and bool(self.tokenizer.encoder.special_pieces)
        return has_pieces or any(shard.kind == "messages" or is_padded(shard) for shard in self.shards)

    def is_chat(self, source: Source) -> bool:
        """Whether its records go through the chat template."""
        return _is_chat(source, self.tokenizer)

    def plans(self, order: OrderConfig) -> list[Plan]:
        """One for each stream: for each source of a mixture, or else for all sources together."""
        return [self.plan(order, stream, {}) for stream in range(len(self.sources) if self.config.is_mixture else 1)]

    def plan(self, order: OrderConfig, stream: int, earlier: Mapping[int, Generation]) -> Plan:
        """`earlier` has the sources, by number, that are to be as they once were."""
        sources, salt = self.sources, ""
        chosen: Sequence[int] = range(len(self.shards))
        if self.config.is_mixture:
            sources, chosen = [source := self.sources[stream]], self.shard_ranges[stream]
            order = order.model_copy(update={"window_bytes": source.config.window_bytes or order.window_bytes})
            salt = earlier.get(stream, source).fingerprint
        if earlier:
            ranges = self.shard_ranges
            had = {ranges[source][shard] for source, generation in earlier.items() for shard in generation.shards}
            chosen = [number for number in chosen if number in had or self.source_numbers[number] not in earlier]
        return self._make_plan(sources, chosen, order, salt)

    def stored_order(self, source: int, order: OrderConfig) -> Plan:
        """One source alone, from front to back, with this order's window size and seed."""
        sequential = OrderConfig(sampler="sequential", seed=order.seed, window_bytes=order.window_bytes)
        return self._make_plan([self.sources[source]], self.shard_ranges[source], sequential, "")

    def _make_plan(self, sources: list[Source], chosen: Sequence[int], order: OrderConfig, salt: str) -> Plan:
        plan: Plan
        if sources[0].config.is_validation:
            plan = SamplerPlan(self.shards, order.model_copy(update={"sampler": _held_out(sources)}), chosen)
            plan.tail_tokens = 0
        elif not isinstance(order.sampler, str):
            plan = SamplerPlan(self.shards, order, chosen)
        elif sources[0].config.stream:
            plan = StreamedPlan(self.shards, chosen, order, max(source.config.open_files for source in sources), salt)
        else:
            plan = PiecePlan(self.shards, chosen, order, salt)
        plan.is_chunked &= not any(source.config.selects for source in sources)
        return plan


def _held_out(sources: list[Source]) -> Sampler:
    first, samples = 0, []
    for source in sources:
        assert source.held_out
        offsets = first + offsets_of(np.array([shard.num_samples for shard in source.shards]))
        first = int(offsets[-1])
        samples.append(source.held_out.numbered(offsets))
    return ListedSampler(np.concatenate(samples))


def without_order(config: Config) -> Config:
    """But for its seed, with which a transform is tried."""
    return config.model_copy(update={"order": OrderConfig(seed=config.order.seed)})


def open_sources(
    config: Config, workers: Workers | None = None, tell: Callable[[Status], object] | None = None
) -> list[Source]:
    """`tell` hears how slow counting goes. By default that is shown here."""
    with show_counting() as show:
        counting = Counting(tell or show, workers)
        sources = [open_source(ReadSettings.of(config, source), counting=counting) for source in config.sources]
    return [try_selection(source, config) for source in sources]


def read_metadata(
    config: Config, workers: Workers | None = None, tell: Callable[[Status], object] | None = None
) -> Metadata:
    return complete_metadata(config, open_sources(config, workers, tell))


def complete_metadata(config: Config, sources: list[Source], on_fault: OnFault = refuse) -> Metadata:
    tokenizer = load_tokenizer(config.tokenizer) if config.tokenizer else None
    variables = config.tokenizer and config.tokenizer.chat_template_kwargs
    if variables and not _has_template(tokenizer):
        raise ConfigError(
            "tokenizer.chat_template_kwargs is set, but the tokenizer has no chat template. "
            "Remove it, or set tokenizer.chat_template or chat_template_file."
        )
    chat = None
    if any(_is_chat(source, tokenizer) for source in sources):
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            raise ConfigError("A source holds chats, which need a tokenizer of type huggingface. Set tokenizer.path.")
        chat = ChatEncoder(tokenizer, variables or {})
    metadata = Metadata(without_order(config), sources, tokenizer, chat, merge_kept(sources))
    for source in sources:
        _check_tokenizer(metadata, source)
        _check_encoding(metadata, source)
        if source.kind in PAIR_KINDS:
            _check_pairs(metadata, source)
        if source.kind in EXAMPLE_KINDS and config.strategy == "concat" and metadata.overlong(source) != "split":
            raise ConfigError(
                f"packing.strategy concat would cut the examples of source {source.name!r} between rows. "
                "Use best_fit, or allow it with `overlong: split` on the source."
            )
    _check_vocabularies(metadata, on_fault)
    return metadata


def _has_template(tokenizer: Tokenizer | None) -> bool:
    return isinstance(tokenizer, HuggingFaceTokenizer) and bool(tokenizer.chat_template)


def _is_chat(source: Source, tokenizer: Tokenizer | None) -> bool:
    return source.kind in ("messages", "chat_pairs") or (source.kind == "alpaca" and _has_template(tokenizer))


def _check_encoding(metadata: Metadata, source: Source) -> None:
    config = source.config
    if config.train_on != "replies" and source.kind not in EXAMPLE_KINDS:
        raise ConfigError(f"Source {source.name!r} sets train_on, but holds no chats or completions. Remove it.")
    if config.special_tokens and source.kind in _TOKEN_KINDS:
        raise ConfigError(f"Source {source.name!r} sets special_tokens, but holds token ids and no text. Remove it.")
    if config.special_tokens == "parse" and not isinstance(metadata.tokenizer, HuggingFaceTokenizer):
        raise ConfigError(
            f"Source {source.name!r} sets special_tokens to parse, but only the special tokens of a tokenizer of type "
            "huggingface have a spelling. Remove it."
        )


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
    if source.kind in _TOKEN_KINDS or metadata.is_chat(source):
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


def _check_vocabularies(metadata: Metadata, on_fault: OnFault) -> None:
    stated = [shard for shard in metadata.shards if shard.vocab_size and shard.num_samples]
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
        logger.warning(
            "%s has a vocabulary of %d, but the tokenizer has %d. Did another tokenizer make it?",
            *(stated[0].file, stated[0].vocab_size, len(metadata.tokenizer)),
        )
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
        on_fault(advise_skipping(shard.file.fault(reason)), shard.file.url)
