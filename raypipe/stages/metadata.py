"""Everything that metadata tells: the shards, the tokenizer, and the settings that depend on them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

from raypipe import __version__
from raypipe.chat.encoder import ChatEncoder
from raypipe.config import Config, OrderConfig, Overlong
from raypipe.config.hub import Commits
from raypipe.errors import ConfigError
from raypipe.objectives import choose_objective
from raypipe.objectives.base import Objective
from raypipe.objectives.encoders import RecordEncoder
from raypipe.plan.base import Plan
from raypipe.plan.choosing import choose_plan, choose_shuffles, order_rules, stream_order
from raypipe.plan.shuffle import Shuffle
from raypipe.sources.shard import Shard
from raypipe.sources.source import Generation, Source
from raypipe.stages.held_out import HeldOutSamples
from raypipe.stages.trial import selection_rules
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.digest import digest
from raypipe.util.documents import Kept

MEANING = ("ignore", "roles", "chat", "special_tokens", "shifted_labels", "holdout_copies", "empty_replies")
"""The settings with which a user answers a refusal, by saying what is meant."""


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
    held_out: HeldOutSamples = field(default_factory=HeldOutSamples)
    """What no source may deliver, beside its own held-out records."""
    changes: tuple[str, ...] = ()
    """These stand for the changes that a resumed run has had, after which its windows may differ from a new run's."""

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
    def commits(self) -> Commits:
        return {repository: commit for source in self.sources for repository, commit in source.commits.items()}

    @cached_property
    def id(self) -> str:
        """Equal for two of these only if the same task gives the same block with both."""
        files = [[file.name, file.version] for shard in self.shards for file in (shard.file, *shard.sidecars)]
        files += [[source.contents, source.catalog.blocked_digest] for source in self.sources]
        configs = [source.config for source in self.sources]
        sources = [
            [one.model_dump(exclude={"weight", "max_passes", "name", "manifest", "blocklist"}), one.identity]
            for one in configs
        ]
        rules = [self.packing, [self.rules(source) for source in self.sources], self.tokenizer and len(self.tokenizer)]
        guarded = [number for number in range(len(configs)) if self.held_out.concerns(number)]
        batch = self.config.batch
        files += [[change] for change in self.changes]
        return digest(
            __version__, files, sources, self.tokenizer_name, rules, guarded, batch.labels, batch.ignore_index
        )

    @cached_property
    def tokenizer_name(self) -> str | None:
        """Stands for all that decides the ids, in parts with dots between them. None where no source is tokenized."""
        encoders = list(map(self.encoder, self.sources))
        if not (self.tokenizer and self.config.tokenizer and any(one.tokenizes for one in encoders)):
            return None
        outline, details = self.tokenizer.fingerprint.split(".")
        parts = [digest(outline, bool(self.config.tokenizer.add_bos), self.config.tokenizer.add_eos), details]
        if isinstance(self.tokenizer, HuggingFaceTokenizer) and any(one.has_examples for one in encoders):
            parts.append(self.tokenizer.examples_fingerprint)
        return ".".join(parts)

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
        if pad_id is None:
            pad_id = self.objective.pad_id
        if pad_id is None and self.config.batch.layout == "padded":
            raise ConfigError("batch.layout padded needs a pad id, and no tokenizer gives one. Set batch.pad_id.")
        return pad_id or 0

    @cached_property
    def objective(self) -> Objective:
        return choose_objective(self.config, self.sources, self.tokenizer)

    def encoder(self, source: Source) -> RecordEncoder:
        """Gives what turns a source's records into documents. Other code asks it, and not the source's `kind`."""
        kind = self.objective.choose_encoder(source, self.tokenizer)
        return kind(source, self.tokenizer, self.config.tokenizer, self.chat, self.config.objective)

    @property
    def lines_a_row(self) -> int:
        """Padded, an example is one of a step's rows, but it may take so many lines of up to `seq_len` tokens."""
        return self.objective.most_lines if self.config.batch.layout == "padded" else 1

    def overlong(self, source: Source) -> Overlong:
        """An example is split only where its own source asks, or where no source holds anything else."""
        shared = self.config.packing.overlong
        if self.encoder(source).has_examples:
            only_examples = all(self.encoder(other).has_examples for other in self.sources)
            return source.config.overlong or (shared if shared and (only_examples or shared != "split") else "error")
        return source.config.overlong or shared or ("error" if self.config.strategy == "none" else "split")

    def rules(self, source: Source) -> dict[str, object]:
        """The resolved settings, beside `packing`, that decide how a source's samples become rows."""
        rules = self.encoding_rules(source) | self.config.objective.rules
        if self.encoder(source).is_chunks:
            return source.config.model_dump(include={"eos_id", "bos_id", "tail"}) | rules
        rules = {"overlong": self.overlong(source), **rules}
        if self.objective.sides > 1:
            rules["layout"] = self.config.layout  # It decides which pairs are too long.
        rules |= order_rules(source)
        return rules | {"chat_template": self.chat.fingerprint} if self.chat and self.encoder(source).is_chat else rules

    def encoding_rules(self, source: Source) -> dict[str, object]:
        """The settings, beside the tokenizer and its template, that change a source's documents.

        One that is at its default is left out, so that a state which was saved before it existed still agrees.
        """
        rules = selection_rules(source)
        if source.config.train_on != "replies":
            rules["train_on"] = source.config.train_on
        rules |= source.config.model_dump(mode="json", include=set(MEANING), exclude_defaults=True)
        if source.config.special_tokens == "text" and source.kind == "text":  # It gives the same ids as no setting.
            del rules["special_tokens"]
        if self.encoder(source).is_chat and self.config.tokenizer and self.config.tokenizer.chat_template_kwargs:
            rules["chat_template_kwargs"] = digest(self.config.tokenizer.chat_template_kwargs)
        return rules

    def inheriting(self, names: Sequence[Collection[str]]) -> "Metadata":
        """Gives the metadata of a run that began at state version 1 or 2, with the settings that sources inherit.

        Correcting them would move the rows that follow the run's state. A source that has joined since inherits none.
        """
        if not any(names):
            return self
        update = {"empty_replies": "train"}
        sources = [
            replace(source, config=source.config.model_copy(update=update)) if "empty_replies" in its else source
            for source, its in zip(self.sources, names)
        ]
        guarded = {number for number, its in enumerate(names) if "holdout_copies" not in its}
        return replace(self, sources=sources, held_out=self.held_out.only_for(guarded))

    def plans(self, order: OrderConfig) -> list[Plan]:
        """One for each stream: for each source of a mixture, or else for all sources together."""
        return [self.plan(order, stream, {}, shuffle) for stream, shuffle in enumerate(self.shuffles(order, {}))]

    def shuffles(self, order: OrderConfig, kept: Mapping[int, Shuffle]) -> list[Shuffle]:
        """One for each stream. `kept` has those of the streams, by number, that go on from a state."""
        return choose_shuffles(self.config, order, self.sources, kept)

    def plan(self, order: OrderConfig, stream: int, earlier: Mapping[int, Generation], shuffle: Shuffle) -> Plan:
        """`earlier` has the sources, by number, that are to be as they once were."""
        sources, salt = self.sources, shuffle.seed_word(earlier.get(stream, self.sources[stream]).fingerprint)
        chosen: Sequence[int] = range(len(self.shards))
        if self.config.is_mixture:
            sources, chosen = [source := self.sources[stream]], self.shard_ranges[stream]
            order = stream_order(order, source)
        if earlier:
            ranges = self.shard_ranges
            had = {ranges[source][shard] for source, generation in earlier.items() for shard in generation.shards}
            chosen = [number for number in chosen if number in had or self.source_numbers[number] not in earlier]
        return self._make_plan(sources, chosen, order, shuffle, salt)

    def stored_order(self, source: int, order: OrderConfig) -> Plan:
        """One source alone, from front to back, with this order's window size and seed."""
        sequential = OrderConfig(sampler="sequential", seed=order.seed, window_bytes=order.window_bytes)
        return self._make_plan([self.sources[source]], self.shard_ranges[source], sequential, Shuffle(), "")

    def _make_plan(
        self, sources: list[Source], chosen: Sequence[int], order: OrderConfig, shuffle: Shuffle, salt: str
    ) -> Plan:
        plan = choose_plan(self.shards, sources, chosen, order, shuffle, salt)
        may_lose = {*self.held_out.compared, *self.held_out.elsewhere} & {self.source_numbers[n] for n in chosen}
        plan.is_chunked &= not (may_lose or any(source.config.selects for source in sources))
        return plan
