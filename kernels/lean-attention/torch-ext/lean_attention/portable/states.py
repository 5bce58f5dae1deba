"""Kernels that combine finished attention states. One program takes one head, so its bits ignore the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _runtime


def merge_states(outputs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    """Merge along the first dimension into the contiguous `out` and `lse`."""
    shards, batch, heads, value_size = outputs.shape
    _runtime.describe_device(out.device)  # refuses tensors that no kernel can read
    with torch.cuda.device_of(out):
        merge_shards[(batch * heads,)](
            outputs, lses, out, lse, shards, heads, *outputs.stride()[:3], *lses.stride()[:2],
            VALUE_SIZE=value_size, CHANNELS=triton.next_power_of_2(value_size), num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip


def total_lse(chunk_lses: Tensor, sinks: Tensor | None, lse: Tensor) -> None:
    """Write the logsumexp of each head's chunks, a power of two in number, and its sink.

    torch's own reduction chooses its order by the size of the batch.
    """
    batch, heads, chunks = chunk_lses.shape
    with torch.cuda.device_of(lse):
        sum_chunk_lses[(batch * heads,)](
            chunk_lses, sinks, lse, heads, CHUNKS=chunks, num_warps=1, enable_fp_fusion=True
        )


@triton.jit
def _weight(lse: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """exp(lse - largest), which is 1 rather than NaN where both are the same infinity."""
    is_largest = lse == largest
    return tl.exp(tl.where(is_largest, 0.0, lse) - tl.where(is_largest, 0.0, largest))


@triton.jit(do_not_specialize=["shards", "heads", "lse_shard_stride", "lse_request_stride"])
def merge_shards(
    outputs: tl.tensor, lses: tl.tensor, out: tl.tensor, lse: tl.tensor, shards: tl.tensor, heads: tl.tensor,
    shard_stride: tl.tensor, request_stride: tl.tensor, head_stride: tl.tensor,
    lse_shard_stride: tl.tensor, lse_request_stride: tl.tensor, VALUE_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    request, head = row // heads, row % heads
    channels = tl.arange(0, CHANNELS)
    lses += request * lse_request_stride + head
    outputs += request * request_stride + head * head_stride

    largest = tl.full((), float("-inf"), tl.float32)
    shard_lse = lses
    for _ in range(shards):
        largest = tl.maximum(largest, tl.load(shard_lse))
        shard_lse += lse_shard_stride

    total = tl.zeros((), tl.float32)
    merged = tl.zeros((CHANNELS,), tl.float32)
    for _ in range(shards):
        log = tl.load(lses)
        weight = _weight(log, largest)
        values = tl.load(outputs + channels, mask=(channels < VALUE_SIZE) & (log != float("-inf")), other=0.0)
        merged += weight * values.to(tl.float32)
        total += weight
        lses += lse_shard_stride
        outputs += shard_stride

    total = tl.where(shards > 0, total, 1.0)
    tl.store(out + row * VALUE_SIZE + channels, (merged / total).to(out.dtype.element_ty), mask=channels < VALUE_SIZE)
    tl.store(lse + row, largest + tl.log(total))


@triton.jit(do_not_specialize=["heads"])
def sum_chunk_lses(
    chunk_lses: tl.tensor, sinks: tl.tensor | None, lse: tl.tensor, heads: tl.tensor, CHUNKS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logs = tl.load(chunk_lses + row * CHUNKS + tl.arange(0, CHUNKS))
    sink = tl.full((), float("-inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + row % heads).to(tl.float32)
    largest = tl.maximum(tl.max(logs, 0), sink)
    tl.store(lse + row, largest + tl.log(tl.sum(_weight(logs, largest), 0) + _weight(sink, largest)))
