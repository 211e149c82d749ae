"""Every format, layout, objective and call, in CPU time, on a small input and on short, long and non-Latin records."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from benchmarks import writers
from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data
from benchmarks.entrants import on_inputs
from benchmarks.process import named
from benchmarks.shape import GPT2, OBJECTIVE_SHAPES, SMOLLM2

CHAT_LAYOUTS = (
    *("Plain chats", "ShareGPT", "Alpaca", "Completions of chats", "Pairs of chats"),
    *("Chats with tools", "Chats with reasoning"),
)
CALLS = {
    "encode_batch": "tokenizers, into NumPy",
    "encode": "tokenizers",
    "decode": "tokenizers",
    "collate": "DataCollatorWithFlattening",
    "fit_tokenizer": "tokenizers' trainer",
}
"""The counterpart of each call."""
_TABLES = "Arrow", "Lance", "MDS", "MDS, zstd", "Dataset", "Dataset, shuffled", "Arrow table", "Polars", "pandas"
_TEXT_FORMS = *_TABLES, "List of dicts", "JSON Lines", "JSON Lines, zstd, streamed", "Text with a separator"
_ID_FORMS = (
    "Megatron",
    "datatrove",
    "Headerless",
    "NumPy",
    "llm.c",
    "llmq",
    "Parquet",
    "Arrow",
    "Lance",
    "MDS",
    "Dataset",
)
_METHODS = "loader num_steps texts validation pinned state_dict load_state_dict seek stats segments"
_SAMPLE, _CALL_SAMPLE, _PEER_SAMPLE = 4, 16, 32
"""Of how many records a contender gets one."""


def formats(data: Data) -> Iterator[Contest]:
    inputs = data.counted_inputs()

    def enter(form: str, setting: str | None = None, is_slow: bool = True) -> Contender:
        name = f"{form} with {setting}" if setting else form
        return replace(on_inputs("sources.in_form", inputs, form, setting, name=name), is_slow=is_slow)

    contenders = [enter(form, is_slow=False) for form in ("Parquet", "CSV", "JSON array")]
    contenders += [enter("JSON Lines", "where", is_slow=False), *map(enter, _TEXT_FORMS)]
    contenders += [enter("Parquet", setting) for setting in ("where", "transform", "keep")]
    yield Contest("formats", "Text in each form to packed batches, GPT-2, in MB a CPU second", contenders, "short", 2)


def ids(data: Data) -> Iterator[Contest]:
    inputs = data.id_inputs()
    contenders = [on_inputs("sources.in_form", inputs, form, None, name=form) for form in _ID_FORMS]
    yield Contest("ids", "Token ids in each form to batches, in M tokens a CPU second", contenders, "short")


def layouts(data: Data) -> Iterator[Contest]:
    for layout in CHAT_LAYOUTS:
        is_plain = "with" not in layout
        tokenizer = SMOLLM2 if is_plain else str(writers.build_once(data.root / "qwen3-template", _write_qwen3))
        contenders = [
            on_inputs("layouts.in_layout", data.inputs(layout, _SAMPLE), tokenizer),
            on_inputs("chat_template.in_layout", data.inputs(layout, _PEER_SAMPLE), tokenizer),
        ]
        title = f"{layout}, SmolLM2{'' if is_plain else ' with the template of Qwen3'}, in MB a CPU second"
        yield Contest(f"layout-{layout}", title, contenders, "short")
    contenders = [
        on_inputs("layouts.in_layout", data.inputs(layout, _SAMPLE), GPT2, name=layout)
        for layout in ("Completions of text", "Pairs of text")
    ]
    yield Contest("layout-text", "Layouts with no template, GPT-2, in MB a CPU second", contenders, "short")


def objectives(data: Data) -> Iterator[Contest]:
    for objective, (tokenizer, seq_len) in OBJECTIVE_SHAPES.items():
        contenders = [
            on_inputs("layouts.for_objective", data.inputs(objective, _SAMPLE), objective),
            on_inputs("collators.batches", data.inputs(objective, _PEER_SAMPLE), objective),
        ]
        title = f"The objective {objective}, {Path(tokenizer).name}, rows of up to {seq_len}, in MB a CPU second"
        yield Contest(f"objective-{objective}", title, contenders, "short")


def calls(data: Data) -> Iterator[Contest]:
    inputs = data.inputs("Text", _CALL_SAMPLE)

    def enter(name: str, role: Role, call: str) -> Contender:
        return Contender(name, role, named("probes.passes.over_inputs", named(call, role == "raypipe"), inputs))

    for call, peer in CALLS.items():
        contenders = [
            enter("raypipe", "raypipe", f"loaders.calls.{call}"),
            enter(peer, "peer", f"loaders.calls.{call}"),
        ]
        yield Contest(f"call-{call}", f"The call {call}, in MB a CPU second", contenders, "short")


def methods(data: Data) -> Iterator[Contest]:
    folders = data.inputs("Text")["small"].folder, data.text(GPT2).folder
    contenders = [
        Contender(name, "raypipe", named("probes.commands.call", name, *folders)) for name in _METHODS.split()
    ]
    yield Contest("methods", "Methods of a pipeline, a loader and a batch, on text", contenders, "large_ms")


def _write_qwen3(folder: Path) -> None:
    """SmolLM2's template prints neither tools nor reasoning, so its vocabulary gets TRL's copy of Qwen3's."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens([f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")])
    tokenizer.chat_template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder)
