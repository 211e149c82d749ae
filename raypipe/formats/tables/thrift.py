"""Thrift's compact encoding, as far as Parquet's footer and page headers need it."""

from typing import Any

Struct = dict[int, Any]
"""Values by field number."""
ERRORS = (ValueError, LookupError, TypeError, RecursionError)
"""Reading damaged bytes, or using what they gave, can raise these errors."""

_TRUE, _FALSE, _I8, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12


class I64(int):
    """A plain `int` is an i32."""


_KINDS = {int: _I32, I64: _I64, bytes: _BINARY, list: _LIST, dict: _STRUCT}


def encode(value: Any) -> bytes:
    """Numbers must not be negative, lists must hold 1 to 14 items, and field numbers must rise by at most 15."""
    if isinstance(value, int):
        return varint(2 * value)
    if isinstance(value, bytes):
        return varint(len(value)) + value
    if isinstance(value, list):
        return bytes([len(value) << 4 | _KINDS[type(value[0])]]) + b"".join(map(encode, value))
    data, last = bytearray(), 0
    for number, item in value.items():
        data.append((number - last) << 4 | _KINDS[type(item)])
        data += encode(item)
        last = number
    return bytes(data) + b"\0"


def varint(number: int) -> bytes:
    data = bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    data.append(number)
    return bytes(data)


class Parser:
    """Every step moves forward within the data, so damage cannot make it hang."""

    def __init__(self, data: bytes | memoryview, at: int = 0) -> None:
        self._data, self.at = data, at

    def struct(self, number: int = 0, last: int | None = None) -> Struct:
        """The rest of a struct, after the field with this number, and up to the `last` one."""
        fields = {}
        while number != last and (header := self._byte()):
            number = number + (header >> 4) if header >> 4 else self._integer()
            if (kind := header & 15) == _I32:  # The commonest by far.
                fields[number] = self._integer()
            else:
                fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind)
        return fields

    def varint(self) -> int:
        data, at, value, shift = self._data, self.at, 0, 0
        while (byte := data[at]) > 127:
            value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
            if shift == 70:
                raise ValueError("A number is too long.")
        self.at = at + 1
        return value | byte << shift

    def _value(self, kind: int) -> Any:
        if kind in (_I16, _I32, _I64):
            return self._integer() if kind == _I32 else I64(self._integer())
        if kind == _STRUCT:
            return self.struct()
        if kind == _LIST:
            header = self._byte()
            return [self._value(header & 15) for _ in range(self.varint() if header >> 4 == 15 else header >> 4)]
        size = self.varint() if kind == _BINARY else {_I8: 1, _DOUBLE: 8}[kind]
        self.at += size
        if self.at > len(self._data):
            raise IndexError("A value ends beyond the data.")
        return bytes(self._data[self.at - size : self.at])

    def _integer(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]
