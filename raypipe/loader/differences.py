"""Comparing a state with a config. A refusal names the cause as the user would write it, and the way to go on."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from raypipe.config import SourceConfig
from raypipe.config.condition import paths_of
from raypipe.config.section import brief
from raypipe.errors import StateError
from raypipe.loader.state_format import StoredSource, digest_rules
from raypipe.sources.discovery import EVERY_FILE
from raypipe.util.digest import shortened

SELECTING = ("where", "fraction", "transform")
"""The settings that may change with `allow_source_changes=True`."""

_SET_BACK = "That would give another stream. Set it back, or start a new run."
_ALLOW = "Set it back, or pass allow_source_changes=True to go on under the new setting, from the source's open window."
_OLD_FILES = (
    f"The state is from an earlier release. If that read other splits, configs, links or copies too, set {EVERY_FILE} "
    "on the source. If it passed over JSON or CSV files that are now read, exclude them."
)
_BLOCK = (
    "To go on without a file that is damaged or gone, put it on the source's `blocklist`, and not in `exclude`, which "
    "is for a file that is new. Otherwise restore the files, with the source's split, config, exclude and columns."
)
_REBUILD = "Build the object as before, with a seed for whatever shuffles it."
_MARKING_COLUMNS = {"split", "label", "kto_tag"}
"""A `where` that reads only these columns answers a refusal of records that are marked as held out or as bad."""
_NARROWED = re.compile(r"(?is)\((?P<first>.*)\) and (?P<after>[^()]*)|(?P<before>[^()]*) and \((?P<last>.*)\)")

_SPELT = {
    "chat_template": "tokenizer.chat_template",
    "chat_template_kwargs": "tokenizer.chat_template_kwargs",
    "layout": "batch.layout",
    "validation": "is_validation",
}
"""The rules whose settings have other names."""
_UNSET: dict[str, object] = {
    "objective": "causal",
    "stream": False,
    "validation": False,
    "fraction": 1,
    "holdout": 0,
    "train_on": "replies",
}
"""The value that a rule has where a state leaves it out."""
_DIGESTED = {
    "chat_template": "The chat template, or a special token that it prints,",
    "chat_template_kwargs": "tokenizer.chat_template_kwargs",
}
"""The rules of which a state holds only a digest, which would tell the user nothing."""
_TOKENIZER_PARTS = (
    "its vocabulary, its special tokens, tokenizer.add_bos or tokenizer.add_eos differs",
    "it has the same vocabulary, but splits or frames a text in another way",
    "it gives other ids for chats, completions or pairs",
)
_FOLLOWS = {"packing.strategy": " Where it is not set, it follows batch.layout and the objective."}


def check_settings(saved: Mapping[str, Any], settings: Mapping[str, Any], free: Collection[str]) -> None:
    """Refuses a change of the settings that all sources share, except those that are `free`."""
    for name, before, now in _differences(saved, settings):
        # A mixture that gains its first text has had no tokenizer, and one in stored order may have had no seed.
        if name in free or (name in ("tokenizer", "order.seed") and None in (before, now)):
            continue
        if name == "tokenizer" and isinstance(before, str):
            parts = zip(before.split("."), now.split("."), _TOKENIZER_PARTS)  # A part that one side lacks is free.
            if not (causes := [cause for then, part, cause in parts if then != part]):
                continue
            raise StateError(f"The tokenizer is not the one that the state was saved with: {causes[0]}. {_SET_BACK}")
        if name == "order.sampler":
            before, now = ("a Sampler" if str(its).startswith("Sampler ") else its for its in (before, now))
            if before == now:
                raise StateError(
                    f"order.sampler gives other indices for the epoch than when the state was saved. {_SET_BACK}"
                )
        raise differs(name, before, now, f"{_SET_BACK}{_FOLLOWS.get(name, '')}")


def check_rules(saved: StoredSource, source: StoredSource, config: SourceConfig, allow_changes: bool) -> bool:
    """Refuses a change of a source's own settings. Tells whether it selects other records now."""
    rules = dict(saved.rules) | (_narrowed(saved, source, config.where) if not allow_changes else {})
    # Where `stream` differs, so do the rules that come with it.
    changes = sorted(_differences(rules, source.rules), key=lambda change: change[0] != "stream")
    for name, before, now in changes:
        if name != "window_bytes" and not (allow_changes and name in SELECTING):
            if name == "open_files":  # The rules have `DEFAULT_OPEN_FILES` where the shuffle chooses the number.
                raise _rule_differs(name, None if saved.shuffle.pieces else before, config.open_files, source, config)
            raise _rule_differs(name, before, now, source, config)
    for name, items in saved.meaning.items():
        if not set(items) <= set(source.meaning.get(name, ())) and not (allow_changes and name in SELECTING):
            raise StateError(
                f"{_SPELT.get(name, name):.200} of source {source.name!r} has lost or changed a value that it had when "
                f"the state was saved. {_ALLOW if name in SELECTING else _SET_BACK}"
            )
    if saved.rules_digest not in (None, digest_rules(saved.rules)):
        raise StateError(
            f"Source {source.name!r} had a setting when the state was saved that it lacks now, and that the state lost "
            f"in being loaded. {_SET_BACK}"
        )
    if saved.held_out not in ([], source.held_out):
        raise StateError(
            f"Source {source.name!r} would hold out other samples than when the state was saved. It holds out the "
            "first records of some files, and one of those is damaged, or is blocked and unknown to this machine's "
            "cache. Restore it, or block it and resume on a machine that has run this config before."
        )
    has_other_marks = saved.meaning.get("where") != source.meaning.get("where")
    is_allowed_change = allow_changes and (has_other_marks or any(name in SELECTING for name, _, _ in changes))
    return is_allowed_change or saved.blocked != source.blocked


def check_counting(saved: StoredSource, source: StoredSource, config: SourceConfig, allow_changes: bool) -> None:
    """Where the bytes are alike and the counts are not, a setting that counts depend on is the cause."""
    for name, before, now in _differences(saved.rules, source.rules) if saved.has_bytes_of(source) else ():
        is_cause = name in ("stream", "separator") or (name == "tail" and before and now)
        if is_cause or (name == "transform" and not allow_changes):
            raise _rule_differs(name, before, now, source, config)


def describe_other_data(saved: StoredSource, source: StoredSource, config: SourceConfig) -> str:
    if saved.data == source.data:
        return "its files have the same names and sizes, but other contents"
    counts = f" ({saved.samples} samples then, {source.samples} now)" if source.samples else ""
    if config.data:
        return f"its rows, their order or its columns differ{counts}"
    return f"its files' names, sizes, counts or columns differ{counts}"


def refuse_other_data(name: str, config: SourceConfig, cause: str, is_old: bool, may_start_again: bool) -> StateError:
    again = "pass allow_source_changes=True to start the source anew" if may_start_again else "start a new run"
    return StateError(
        f"The data of source {name!r} is not what the state was saved with: {cause}. {f'{_OLD_FILES} ' * is_old}"
        f"{_REBUILD if config.data else _BLOCK} If other data is meant, {again}."
    )


def reads_only_marks(where: str) -> bool:
    return {path[0] for path in paths_of(where)} <= _MARKING_COLUMNS


def differs(name: str, before: object, now: object, remedy: str = _SET_BACK) -> StateError:
    before, now = ("not set" if value is None else brief(value) for value in (before, now))
    return StateError(f"{name:.200} was {before} when the state was saved, and is {now} now. {remedy}")


def _rule_differs(name: str, before: Any, now: Any, source: StoredSource, config: SourceConfig) -> StateError:
    if name in _DIGESTED:
        return StateError(f"{_DIGESTED[name]} of source {source.name!r} is not as the state has it. {_SET_BACK}")
    before, now = (_UNSET.get(name) if value is None else value for value in (before, now))
    spelt, remedy = _SPELT.get(name, name), _ALLOW if name in SELECTING else _SET_BACK
    if name == "overlong" and not config.overlong:
        spelt = "packing.overlong"
    if name == "holdout":
        remedy = "The run would then validate on samples that it has trained on. Set it back, or start a new run."
    return differs(f"{spelt} of source {source.name!r}", before, now, remedy)


def _narrowed(saved: StoredSource, source: StoredSource, where: str | None) -> dict[str, object]:
    """Gives the present `where` if it is the saved one joined to a condition on marks, as remedies are."""
    found = _NARROWED.fullmatch(where or "")
    if not (found and "where" in source.rules and reads_only_marks(found["after"] or found["before"])):
        return {}
    is_joined = saved.rules.get("where") == shortened(found["first"] or found["last"])
    return {"where": source.rules["where"]} if is_joined else {}


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Names with both their values. A setting that only one side has counts as None on the other."""
    return [(name, before.get(name), now.get(name)) for name in {**now, **before} if before.get(name) != now.get(name)]
