"""A hint to the processor from a compiled loop, for which Numba has no function of its own."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from raypipe.util.arrays import Array

_LINE_BYTES = 64


@register_jitable(inline="always")
def warm_runs(array: Array, starts: Array, lengths: Array, run: int, done: int, count: int) -> tuple[int, int]:
    """Start to load values into the processor's cache, without waiting.

    They are the next `count` of these runs, from `done` values after the start of `run`. Gives the place after them.
    """
    step = _LINE_BYTES // array.itemsize
    while count and run < len(starts):
        if done >= lengths[run]:
            run, done = run + 1, done - lengths[run]
            continue
        some = min(count, lengths[run] - done)
        index = starts[run] + done
        stop = index + some + step - 1
        while index < stop:  # A `range` with this step would cost a division.
            _prefetch(array, index)  # type: ignore[call-arg]  # Numba gives the first argument.
            index += step
        done, count = done + some, count - some
    return run, done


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
