"""A hint to the processor from a compiled loop, for which Numba has no function of its own."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from raypipe.util.arrays import Array

_LINE_BYTES = 64


def warm(array: Array, start: int, length: int) -> None:
    """Start to load a part of the array into the processor's cache, without waiting. Outside Numba it does nothing."""


@overload(warm)
def _compiled_warm(array: Any, start: Any, length: Any) -> Any:
    def each_line(array: Any, start: Any, length: Any) -> None:
        step = _LINE_BYTES // array.itemsize
        for index in range(start, start + length + step - 1, step):
            _prefetch(array, index)  # type: ignore[call-arg]  # Numba gives the first argument.

    return each_line


@intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """LLVM's instruction. It is harmless at any address, so the index needs no check."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        items = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(items, [arguments[1]]), cgutils.voidptr_t)
        to_read, in_all_caches, as_data = map(cgutils.int32_t, (0, 3, 1))
        form = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        instruction = builder.module.declare_intrinsic("llvm.prefetch", [address.type], form)
        builder.call(instruction, [address, to_read, in_all_caches, as_data])

    return numba.void(array, index), emit
