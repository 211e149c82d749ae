"""Which columns of a table a source reads. A role is what a column serves as, such as `text` or `prompt`."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Literal

from raypipe.config import SourceConfig
from raypipe.config.condition import paths_of
from raypipe.config.source import NAMED_ROLES
from raypipe.formats.records import Kind

Shape = Literal["list", "object", "scalar", "open chat"]
"""An open chat is a list of messages that does not end in a reply, in a record that has both sides of a pair."""

PAIR_COLUMNS = {"chosen": "chosen", "rejected": "rejected"}
"""Pairs are read by these names only where a table has none of the usual columns."""
USUAL_COLUMNS = [
    {"tokens": "input_ids"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "completion": "completion"},
    {"text": "text"},
    {"instruction": "instruction", "output": "output"},
]
"""With no setting, the first of these that a table has is read."""
_PROMPT_COLUMNS = [{"prompt": "prompt"}, {"instruction": "instruction"}]
"""Where a prompt needs no reply, these serve too."""
TEXT_LIST = "text list"
"""The role of the last of a source's `texts`, where that column holds lists."""
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_COLUMNS = ("attention_mask", "seq_lengths", "position_ids", "token_type_ids")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "systemInstruction")
CONTEXT_COLUMNS = ("input", "context")
TOOL_COLUMNS = ("tools", "functions", "toolConfig")
LABEL_COLUMNS = ("label", "kto_tag")
GRADE_COLUMNS = ("label", "score")
"""Beside a source's `texts`, these usually tell whether the texts belong together. They are read only to be checked."""
MEDIA_COLUMNS = ("images", "image", "image_url", "audios", "audio", "videos", "video")
REASONING_COLUMNS = ("reasoning", "reasoning_content", "thinking", "chain_of_thought")
UNREAD_COLUMNS = ("instruction", "history", "documents", *REASONING_COLUMNS, *MEDIA_COLUMNS)
"""These usually hold content, but it has no certain place in the example. They are read only to be checked."""
INSTRUCTED = "instruction as prompt"
"""A second role for the `instruction` that is the prompt of a pair. It tells the encoder to use Alpaca's layout."""
ANSWER_COLUMNS = ("completion", "response", *PAIR_COLUMNS)
_RIVAL_COLUMNS = (*ANSWER_COLUMNS, "text", *LOSS_MASKS)
_BESIDE_EXAMPLES = (
    *(*SYSTEM_COLUMNS, *CONTEXT_COLUMNS, *TOOL_COLUMNS, "chat_template_kwargs"),
    *(name for name in UNREAD_COLUMNS if name != "instruction"),
)
EXTRA_COLUMNS: dict[Kind, tuple[str, ...]] = {
    "tokens": (*TOKEN_COLUMNS, *LOSS_MASKS),
    "messages": (*_BESIDE_EXAMPLES, *LABEL_COLUMNS),
    "completions": (*_BESIDE_EXAMPLES, *LABEL_COLUMNS, "instruction"),
    "alpaca": (*_BESIDE_EXAMPLES, *LABEL_COLUMNS),
    "pairs": (*_BESIDE_EXAMPLES, "prompt", "instruction", INSTRUCTED),
    "chat_pairs": (*_BESIDE_EXAMPLES, "prompt"),
    "text": (),
    "texts": (),
    "text_lists": (),
}
"""These are also read where a table has them, each in the role of its own name. Any other column is metadata."""
TURN_ROLES = ("prompt", "completion", *PAIR_COLUMNS)
"""These roles hold a text, a message or a chat."""
_JSON_ROLES = {"messages", "chat_template_kwargs", *TOOL_COLUMNS, *LABEL_COLUMNS, *UNREAD_COLUMNS} - {"instruction"}
_JSON_ROLES.add(TEXT_LIST)
_CHAT_COLUMNS = ("messages", "conversations")
_OTHER_CHAT_COLUMNS = ("conversation", "contents")
"""WildChat's and Gemini's. One is read where it holds lists, and the table has nothing else to read."""


@dataclass(frozen=True)
class Roles:
    """The fields `main` and `extra` map roles to column names."""

    kind: Kind
    main: dict[str, str]
    """These decide a source's fingerprint and the sizes of its pieces, and so its order."""
    extra: dict[str, str]
    is_guess: bool
    rivals: tuple[str, ...] = ()
    """The unread columns that belong to another layout than the one that was guessed. The first records are checked."""

    @property
    def columns(self) -> dict[str, str]:
        return self.main | self.extra

    def is_json(self, role: str) -> bool:
        """Whether the role's values may be nested, and so reach the tokenizer as JSON text."""
        return role in _JSON_ROLES or (self.kind in ("messages", "chat_pairs") and role in TURN_ROLES)


def named_columns(source: SourceConfig) -> dict[str, str]:
    """Gives the columns that the settings name, with the usual names for the others that they need."""
    if source.texts:
        return dict(zip(text_roles(source, ends_in_list=False), source.texts))
    named = {role: name for role in NAMED_ROLES if (name := getattr(source, role)) is not None}
    if "text_pair" in named:
        return {"text": "text"} | named
    if named.keys() & {"labels", "mask"}:
        return {"tokens": "input_ids"} | named
    if named.keys() & PAIR_COLUMNS:
        return PAIR_COLUMNS | named
    if named.keys() & {"prompt", "completion"}:
        return {"prompt": "prompt", "completion": "completion"} | named
    if named.keys() & {"instruction", "input", "output"}:
        return {"instruction": "instruction", "output": "output"} | named
    return named


def text_roles(source: SourceConfig, ends_in_list: bool) -> list[str]:
    """Gives the role of each of a source's `texts`."""
    *others, last = (f"texts[{number}]" for number in range(len(source.texts or ())))
    return [*others, TEXT_LIST if ends_in_list else last]


def choose_roles(source: SourceConfig, present: Mapping[str, Shape]) -> Roles | None:
    """Gives None if the table lacks the columns that are named, or all of the usual ones."""
    named = named_columns(source)
    if source.texts:
        ends_in_list = present.get(source.texts[-1]) == "list"
        texts = dict(zip(text_roles(source, ends_in_list), source.texts))
        is_found = present.keys() >= set(source.texts)
        return Roles("text_lists" if ends_in_list else "texts", texts, {}, is_guess=False) if is_found else None
    label = {"label": named.pop("label")} if source.label else {}
    choices = [named] if named else [*USUAL_COLUMNS, PAIR_COLUMNS]
    if label and not named:
        choices = [choice for choice in choices if "tokens" not in choice]
    if source.reads_prompts:
        choices = _prompt_choices(source, named)
    elif source.prompt and "completion" in named and not source.completion:
        choices.append(PAIR_COLUMNS | {"prompt": source.prompt})
    if not named:
        choices.append({side: f"{side}_messages" for side in PAIR_COLUMNS})
        choices += [{"messages": name} for name in _OTHER_CHAT_COLUMNS if present.get(name) == "list"]
    if not source.reads_prompts and (chat := _chat_before_sides(named, present)):
        choices.insert(1 if "input_ids" in present and not named else 0, PAIR_COLUMNS | named | {"prompt": chat})
    main = next((dict(choice) for choice in choices if present.keys() >= set(choice.values())), None)
    if main is None or not present.keys() >= set(label.values()):
        return None
    if label and "text" in main and "text_pair" in present:
        main.setdefault("text_pair", "text_pair")
    if main.keys() == {"prompt"} and present[main["prompt"]] == "list":
        main = {"messages": main["prompt"]}
    kind: Kind = "text"
    if "tokens" in main:
        kind = "tokens"
        for name in "labels", main["tokens"][: main["tokens"].rfind(".") + 1] + "labels":
            # One label for each record is something else.
            if present.get(name) == "list" and not named.keys() & {"mask", "labels"}:
                main["labels"] = name
    elif "messages" in main:
        kind = "messages"
        main |= {"tools": "tools"} if "tools" in present else {}
    elif "chosen" in main:
        if "prompt" in present and "prompt" not in main.values():
            main.setdefault("prompt", "prompt")
        kind = "pairs" if all(present[name] == "scalar" for name in main.values()) else "chat_pairs"
    elif "prompt" in main:
        kind = "completions" if all(present[name] == "scalar" for name in main.values()) else "messages"
    elif "instruction" in main:
        kind = "alpaca"
    main |= label
    if kind == "tokens":
        # A mask or labels that are named are all that decides the loss.
        roles = [*TOKEN_COLUMNS, *(() if named.keys() & {"mask", "labels"} else LOSS_MASKS)]
        extra = {
            role: name
            for role in roles
            for name in beside_ids(main["tokens"], role, present)
            if present.get(name) == "list"
        }
    else:
        extra = {name: name for name in optional_columns(source, kind, main) if name in present}
        # Sides that are whole chats hold their own prompt.
        if "chosen" in main and "prompt" not in main and present[main["chosen"]] != "list":
            for name in [
                name for name in ("instruction", "question", "query", "problem") if present.get(name) == "scalar"
            ][:1]:
                extra = {role: its for role, its in extra.items() if its != name} | {"prompt": name}
                extra = {INSTRUCTED: name} | extra if (kind, name) == ("pairs", "instruction") else extra
    rivals = [name for name in _rival_columns(kind, present) if name not in {*main.values(), *extra, *source.ignore}]
    return Roles(kind, main, extra, not named, () if named or source.reads_prompts else tuple(rivals))


def _prompt_choices(source: SourceConfig, named: dict[str, str]) -> list[dict[str, str]]:
    """The columns that prompts may be read from. A reply is read with its prompt where the table has one."""
    if not named:
        return [*(choice for choice in USUAL_COLUMNS if choice.keys().isdisjoint({"tokens", "text"})), *_PROMPT_COLUMNS]
    return [
        named,
        {role: name for role, name in named.items() if role not in ("completion", "output") or getattr(source, role)},
    ]


def _rival_columns(kind: Kind, present: Mapping[str, Shape]) -> list[str]:
    if kind == "text":
        return ["output"] if present.keys() >= {"instruction", "output"} else []
    if kind not in ("messages", "completions", "alpaca"):
        return []
    return [name for name in (*_RIVAL_COLUMNS, "instruction") if name in present]


def optional_columns(source: SourceConfig, kind: Kind, read: Mapping[str, str]) -> list[str]:
    """The extra columns of a kind, but for those that are `read` already, and those that the source ignores."""
    return [name for name in EXTRA_COLUMNS[kind] if name not in {*read, *read.values(), *source.ignore}]


def _chat_before_sides(named: Mapping[str, str], present: Mapping[str, Shape]) -> str | None:
    """The column of a chat that the sides of a pair go on from. A side that is one message cannot stand alone."""
    if named.keys() - PAIR_COLUMNS.keys() or (named and "prompt" in present):
        return None
    is_one_message = present.get(named.get("chosen", "chosen")) == "object"
    shapes = ("open chat", "list") if is_one_message else ("open chat",)
    return next((name for name in _CHAT_COLUMNS if present.get(name) in shapes), None)


def beside_ids(ids: str, role: str, present: Container[str]) -> list[str]:
    """The names that the mask of a column of ids may have, the surest last. A mask of other ids is not among them."""
    prefixes = "", ids[: ids.rfind(".") + 1], ids.removesuffix("input_ids")
    return [prefix + role for prefix in prefixes if ids == f"{prefix}input_ids" or f"{prefix}input_ids" not in present]


def unsettled_grades(source: SourceConfig) -> list[str]:
    """The columns that may grade a source's `texts`, but for those that one of its settings deals with."""
    if not source.texts or source.transform:
        return []
    tested = [path[0] for path in paths_of(source.where)] if source.where else []
    return [name for name in GRADE_COLUMNS if name not in {*source.texts, *source.ignore, *tested}]
