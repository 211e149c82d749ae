"""Reading and changing the contents of a `tokenizer.json`, which is called a spec here."""

from collections.abc import Container
from typing import Any

import numpy as np

from raypipe.util.digest import digest, digest_bytes

Spec = dict[str, Any]

_NOT_OPTIONS = {"vocab", "merges", "dropout", "trim_offsets", "str_rep"}
"""A fingerprint's first part covers the first two. The others do not change any id."""
_DEFAULTS: dict[str, Spec] = {
    "ByteLevel": {"use_regex": True},
    "Metaspace": {"split": True, "prepend_scheme": "always"},
    "Punctuation": {"behavior": "Isolated"},
}
"""The options that older files leave out, apart from those that are false by default."""
_AS_ONE_SPACE: list[Spec] = [
    {"type": "Strip", "strip_left": False, "strip_right": True},
    {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "},
]


def steps(part: Spec | None) -> list[Spec]:
    """The steps of a normalizer, pre-tokenizer or decoder, with nested sequences flattened and defaults filled in."""
    if not part:
        return []
    if (nested := part.get("normalizers", part.get("pretokenizers", part.get("decoders")))) is not None:
        return [step for each in nested for step in steps(each)]
    step = _DEFAULTS.get(part.get("type", ""), {}) | part
    if step.get("type") == "Metaspace" and not step.pop("add_prefix_space", True):
        step["prepend_scheme"] = "never"
    if step.get("type") == "BertNormalizer" and step.get("strip_accents") is None:
        step["strip_accents"] = step.get("lowercase")
    return [step]


def digest_options(spec: Spec, model_type: str) -> str:
    """Gives a digest of all that decides a text's ids beside the vocabulary and the merges.

    It is taken from the file and not from `tokenizers`, whose versions write the same tokenizer in different ways.
    """
    vocabulary = spec["model"]["vocab"]
    scores = np.array([score for _, score in vocabulary] if model_type == "Unigram" else [], "<f4")
    parts = [
        steps(spec.get("normalizer")),
        steps(spec.get("pre_tokenizer")),
        [spec["model"] | {"type": model_type}],
        sorted(spec.get("added_tokens", []), key=lambda token: token["id"]),
    ]
    return digest([[_options(each) for each in part] for part in parts], digest_bytes(scores.tobytes()))


def _options(part: Spec) -> Spec:
    """An option that is off is left out, because a file may be older than the option."""
    return {
        key: value
        for key, value in part.items()
        if key not in _NOT_OPTIONS and value is not False and value not in (None, "")
    }


def with_parsed(spec: Spec, tokens: Container[str]) -> Spec:
    """These special tokens become ordinary added tokens, so a text that spells one gets its id."""
    added = spec.get("added_tokens", [])
    return spec | {"added_tokens": [one | {"special": False} if one["content"] in tokens else one for one in added]}


def continuing(spec: Spec) -> Spec:
    """Gives the spec for a text that goes on from another. No space is put before it or stripped from its start."""
    normalizers, splitters = before = steps(spec.get("normalizer")), steps(spec.get("pre_tokenizer"))
    if {"WhitespaceSplit", "Metaspace"} <= {step["type"] for step in splitters}:
        # As in T5, these drop the spaces and then mark every word. Marking the spaces alone spares the first word.
        normalizers = [*normalizers, *_AS_ONE_SPACE]
        splitters = [step for step in splitters if step["type"] != "WhitespaceSplit"]
    changes: dict[str, Spec] = {"Strip": {"strip_left": False}, "Metaspace": {"prepend_scheme": "never"}}
    normalizers = [step | changes.get(step["type"], {}) for step in normalizers if step["type"] != "Prepend"]
    changes["ByteLevel"] = {"add_prefix_space": False}
    splitters = [step | changes.get(step["type"], {}) for step in splitters]
    if (normalizers, splitters) == before:
        return spec
    return spec | {
        "normalizer": _sequence("normalizers", normalizers),
        "pre_tokenizer": _sequence("pretokenizers", splitters),
    }


def _sequence(key: str, parts: list[Spec]) -> Spec | None:
    return {"type": "Sequence", key: parts} if parts[1:] else next(iter(parts), None)


def split_bytes_by(pattern: str) -> Spec:
    """The pre-tokenizer of a byte-level BPE with its own pattern."""
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, to_bytes]}
