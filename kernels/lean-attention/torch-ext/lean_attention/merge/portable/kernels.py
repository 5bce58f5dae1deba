"""One program takes one head, so its bits ignore the batch."""

import triton
import triton.language as tl

from ..._runtime import Strided


@triton.jit
def _read_lse(pointer: tl.tensor) -> tl.tensor:
    """flash-mla marks a row without keys by +inf."""
    lse = tl.load(pointer)
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def _weight(lse: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """exp(lse - largest), which is 1 rather than NaN where both are -inf."""
    is_largest = lse == largest
    return tl.exp(tl.where(is_largest, 0.0, lse) - tl.where(is_largest, 0.0, largest))


@triton.jit(do_not_specialize=["shards", "heads"])
def merge_shards(
    outputs: Strided,
    lses: Strided,
    out: tl.tensor,
    lse: tl.tensor,
    shards: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request, token, head = row // heads // tokens, row // heads % tokens, row % heads
    channels = tl.arange(0, CHANNELS)
    logs = lses.data + (request * lses.strides[1] + token * lses.strides[2] + head * lses.strides[3])
    rows = outputs.data + (request * outputs.strides[1] + token * outputs.strides[2] + head * outputs.strides[3])

    largest = tl.full((), float("-inf"), tl.float32)
    shard_log = logs
    for _ in range(shards):
        largest = tl.maximum(largest, _read_lse(shard_log))
        shard_log += lses.strides[0]

    total = tl.zeros((), tl.float32)
    merged = tl.zeros((CHANNELS,), tl.float32)
    for _ in range(shards):
        log = _read_lse(logs)
        weight = _weight(log, largest)
        values = tl.load(rows + channels, mask=(channels < VALUE_SIZE) & (log != float("-inf")), other=0.0)
        merged += weight * values.to(tl.float32)
        total += weight
        logs += lses.strides[0]
        rows += outputs.strides[0]

    total = tl.where(shards > 0, total, 1.0)
    tl.store(out + row * VALUE_SIZE + channels, (merged / total).to(out.dtype.element_ty), mask=channels < VALUE_SIZE)
    tl.store(lse + row, largest + tl.log(total))
