"""Records that are dicts, as JSON, CSV and a transform give them. Their keys may vary."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.errors import SampleError
from raypipe.formats.tables.columns import Table
from raypipe.formats.tables.outlines import outline_values
from raypipe.formats.tables.roles import (
    LOSS_MASKS,
    TOKEN_COLUMNS,
    Shape,
    choose_roles,
    named_columns,
    optional_columns,
)
from raypipe.formats.tables.values import look_up, to_column
from raypipe.util.documents import Documents

_LISTS = list, np.ndarray


class DictTable(Table):
    @cached_property
    def _paths(self) -> list[str]:
        return [name for name in named_columns(self.settings.source).values() if "." in name]

    def can_read(self, present: dict[str, Shape]) -> bool:
        return bool(present if self.settings.reads_all_columns else choose_roles(self.settings.source, present))

    def note_columns(self, record: dict[str, Any], present: dict[str, Shape], prefix: str = "") -> None:
        for key, value in record.items():
            shape: Shape = "list" if isinstance(value, _LISTS) else "object" if isinstance(value, dict) else "scalar"
            if "chosen" in record and "rejected" in record and key in ("messages", "conversations") and _is_open(value):
                shape = "open chat"
            if present.get(name := f"{prefix}{key}", "scalar") == "scalar":
                present[name] = shape
            if shape == "object" and any(path.startswith(f"{name}.") for path in self._paths):
                self.note_columns(value, present, f"{name}.")

    def use_columns(self, present: dict[str, Shape], has_records: bool) -> None:
        """Chooses among the columns that the file's first records have."""
        self.choose_columns(present | ({"tools": "list"} if "messages" in present else {}), has_records)
        # Any record may have these, whatever the first ones have.
        optional = optional_columns(self.settings.source, self.kind, self.roles.columns)
        self.roles.extra.update({name: name for name in optional if self.kind != "tokens"})

    def plain_types(self) -> dict[str, pa.DataType]:
        """Gives the types with which the columns need no Python to become samples, or nothing if there are none.

        Those are strings, and nulls for the optional columns that hold more.
        """
        roles = self.roles
        if self.settings.reads_all_columns or self.kind == "tokens" or any(map(roles.is_json, roles.main)):
            return {}
        strings = {name: pa.large_string() for role, name in roles.columns.items() if not roles.is_json(role)}
        return strings | {name: pa.null() for role, name in roles.columns.items() if roles.is_json(role)}

    def convert(self, records: list[dict[str, Any]] | pa.Table) -> pa.Table | Documents:
        """A table has the `plain_types`."""
        if isinstance(records, pa.Table):
            plain = {role: records[name] for role, name in self.roles.columns.items()}
            filled = (role for role in plain if role in self.roles.main or plain[role].null_count < len(records))
            return self.from_columns({role: plain[role] for role in filled}, {})
        self._check_nothing_is_missed(records)
        columns, plain_chats = {}, dict[str, pa.Array]()
        keys = set().union(*records) if self.roles.extra and self.kind != "tokens" else None
        for role, name in self.roles.columns.items():
            if keys is not None and role in self.roles.extra and name not in keys:
                continue
            values = (
                [look_up(record, name) for record in records]
                if "." in name
                else [record.get(name) for record in records]
            )
            if role == "messages":
                values, plain_chats = outline_values(values)
            columns[role] = to_column(self.roles, role, values)
        return self.from_columns(columns, plain_chats)

    def _check_nothing_is_missed(self, records: list[dict[str, Any]]) -> None:
        """Keys may vary, but not so that the columns chosen from the first records would misread a later one."""
        if self.kind == "tokens":
            is_decided = self.settings.source.labels or self.settings.source.mask
            masks = (
                [*TOKEN_COLUMNS, *(() if is_decided else LOSS_MASKS)] if self.columns["tokens"] == "input_ids" else []
            )
            for name in [*masks, *(() if is_decided else ["labels"])]:
                for index, record in enumerate(() if name in self.roles.columns else records):
                    if isinstance(record.get(name), _LISTS):
                        raise SampleError(
                            index, f"has {name}, and the file's first records have none. Give all of them {name}."
                        )
        self.check_guess(records)


def _is_open(chat: Any) -> bool:
    last = chat[-1] if isinstance(chat, list) and chat else None
    speaker = isinstance(last, dict) and (last.get("role") or last.get("from"))
    return str(speaker).lower() in ("user", "human", "tool", "observation")
