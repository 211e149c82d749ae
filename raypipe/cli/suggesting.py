"""Suggesting an objective from a table's columns and the tokenizer."""

from typing import Any, NamedTuple

from raypipe.chat.unstated import awaits_reply
from raypipe.cli.guessing import Columns, guess_pair, type_name
from raypipe.formats.tables.roles import ANSWER_COLUMNS
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer

_LABELS = "label", "labels", "sentiment", "class", "category", "target"
_TEXTS = "text", "sentence", "content", "review", "body", "tweet", "comment_text", "sms"
_TEXT_PAIRS = [
    *(("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")),
    *((f"{name}1", f"{name}2") for name in ("sentence", "text", "question")),
    *((f"{name}_a", f"{name}_b") for name in ("sentence", "text")),
]
_QUERIES = "anchor", "query", "question"
_POSITIVES = "positive", "pos", "positives"
_DOCUMENTS = "answer", "passage", "document"
_PROMPTS = "prompt", "messages", "conversations", "question", "problem", "instruction"
_REPLIES = (*ANSWER_COLUMNS, "output", "answer", "solution")
_KEPT = "id", "task_id", "answer", "solution", "ground_truth"
MOST_CLASSES = 100


class Suggestion(NamedTuple):
    objective: str
    settings: dict[str, Any]
    """The source's settings that go with it."""
    reason: str


def is_encoder(tokenizer: Tokenizer | None) -> bool:
    return isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.is_bert and tokenizer.mask_id is not None


def suggest_objective(columns: Columns, tokenizer: Tokenizer | None) -> Suggestion | None:
    """Gives None where the columns point to no objective. Plain text is masked or causal, as the tokenizer is."""
    types, encodes = {name: type_name(values) for name, values in columns.items()}, is_encoder(tokenizer)
    strings = [name for name, its in types.items() if its == "string"]
    if guess_pair(columns) or "input_ids" in columns:
        return None
    pair = next((pair for pair in _TEXT_PAIRS if set(pair) <= set(strings)), ())
    labels = [name for name in (*_LABELS, *("score",) * bool(pair)) if _may_be_labels(columns.get(name, []))]
    if labels and pair:
        settings = {"text": pair[0], "text_pair": pair[1], "label": labels[0]}
        return Suggestion("classification", settings, "These look like pairs of texts with a label")
    query = next((name for name in _QUERIES if name in strings), None)
    answers = [name for name in (*_POSITIVES, *_DOCUMENTS * encodes) if types.get(name) in ("string", "list of string")]
    if not labels and (texts := [query, answers[0]] if query and answers else list(pair * encodes)):
        if types[texts[1]] == "string":  # Only the last column may hold lists.
            negatives = [name for name in types if name.startswith(("neg", "hard_neg"))]
            texts += [name for name in negatives if name in strings]
            texts += [name for name in negatives if types[name] == "list of string"][:1]
        return Suggestion("contrastive", {"texts": tuple(texts)}, "These look like texts that belong together")
    texts = [name for name in (*_TEXTS, *strings * encodes) if name in strings and name not in labels]
    # Corpora for language models have columns such as `category` too, so with their tokenizers none is a sign.
    if texts and labels and (encodes or (not tokenizer and labels[0] == "label")):
        return Suggestion("classification", {"text": texts[0], "label": labels[0]}, "These look like labelled texts")
    return None if encodes or texts else _suggest_generation(columns, types)


def _may_be_labels(values: list[Any]) -> bool:
    if all(isinstance(value, str) for value in values):
        return 0 < len(set(values)) <= MOST_CLASSES or all(value[-1:].isdigit() for value in values or [""])
    return all(isinstance(value, int | float) for value in values)


def _suggest_generation(columns: Columns, types: dict[str, str]) -> Suggestion | None:
    for name in [name for name in _PROMPTS if columns.get(name)][:1]:
        is_open_chat = all(map(awaits_reply, columns[name])) and columns.keys().isdisjoint(ANSWER_COLUMNS)
        others = [other for other, its in types.items() if its == "string" and other != name and "id" not in other]
        if is_open_chat or (types[name] == "string" and not others and columns.keys().isdisjoint(_REPLIES)):
            role = "messages" if is_open_chat else "instruction" if name == "instruction" else "prompt"
            settings = {role: name, "keep": tuple(filter(columns.__contains__, _KEPT))}
            return Suggestion("generation", settings, "These prompts have no replies")
    return None
