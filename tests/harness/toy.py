"""A small operation on any kernel's runtime, with a record, a growing size, scratch and a step of torch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Call(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    factor: float


@triton.jit
def add_rows(x, y, out, rows, factor, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, COLUMNS)
    total = tl.load(x.data + row * x.strides[0] + column) + tl.load(y.data + row * y.strides[0] + column)
    tl.store(out + row * COLUMNS + column, total * factor, row < rows)


def toy_operation(runtime, planned, growing=("x", "y")):
    """`-(x + y) * factor`, transposed. `planned` gets each plan."""

    def check(call):
        runtime.check_tensor("x", call.x, ("rows", 8), (torch.float32,))
        runtime.check_tensor("y", call.y, call.x.shape, (torch.float32,), call.x.device)
        runtime.check_number("factor", call.factor)

    def trace(call):
        check(call)
        return "traced"

    def plan(plan, call):
        check(call)
        planned.append(plan)
        rows, (first, second) = call.x.shape[0], (call.x.new_empty(call.x.shape) for _ in range(2))
        x, y, count = runtime.Strided.of_rows(call.x), runtime.Strided.of_rows(call.y), runtime.varying(rows)
        options = runtime.Options(warps=1)
        plan.launch(add_rows, (rows,), options, x=x, y=y, out=first, rows=count, factor=call.factor, COLUMNS=8)
        plan.call(torch.neg, first, out=second)
        return second.mT

    return runtime.Operation(Call, plan, trace, growing=growing)
