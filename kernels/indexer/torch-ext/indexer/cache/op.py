"""The cache functions' calls: their checks and registered ops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import (
    AnyTensor,
    Operand,
    Operation,
    Paths,
    Plan,
    UnsupportedError,
    check_integer,
    check_strided,
    check_tensor,
)
from .pages import CHANNELS, SCALE_BYTES, checked_page_size

_PATHS = Paths(__package__, "portable")


class Quantize(NamedTuple):
    k: AnyTensor
    kv_cache: AnyTensor
    slot_mapping: AnyTensor
    quant_block_size: int
    kv_cache_dtype: str


class Store(NamedTuple):
    key: AnyTensor
    index_k_with_scale: AnyTensor
    out_cache_loc: AnyTensor
    page_size: int


class Gather(NamedTuple):
    kv_cache: AnyTensor
    dst_k: AnyTensor
    dst_scale: AnyTensor
    block_table: AnyTensor
    cu_seq_lens: AnyTensor


class Write(NamedTuple):
    """What a path gets from either writer."""

    keys: Operand
    cache: Operand
    slots: Operand
    page_size: Any
    scaling: str  # "quotient", "power of two" or "reciprocal"


class Read(NamedTuple):
    """Likewise, from the gather. Both destinations are bytes."""

    cache: Operand
    codes: Operand
    scales: Operand
    table: Operand
    bounds: Operand
    page_size: Any


def _check_channels(name: str, keys: AnyTensor) -> None:
    if keys.shape[1] != CHANNELS:
        raise UnsupportedError(f"{name} must have {CHANNELS} channels, got {keys.shape[1]}")


def _checked_write(call: Quantize | Store, scaling: str) -> Write:
    (keys_name, cache_name, slots_name, *_), (keys, cache, slots, *_) = type(call)._fields, call
    check_tensor(keys_name, keys, ("tokens", "channels"), (torch.bfloat16, torch.float16, torch.float32))
    _check_channels(keys_name, keys)
    page_size = checked_page_size(cache_name, cache, keys.device)
    check_strided(slots_name, slots, ("tokens",), (torch.int32, torch.int64), keys.device)
    # vLLM pads its keys for a graph, but not always its slots.
    if slots.shape[0] > keys.shape[0] or (isinstance(call, Store) and slots.shape[0] != keys.shape[0]):
        raise ValueError(f"{slots_name} must have a slot for each of {keys.shape[0]} keys, got {slots.shape[0]}")
    return Write(keys, cache, slots, page_size, scaling)


def _checked_quantize(call: Quantize) -> Write:
    check_integer("quant_block_size", call.quant_block_size, least=1)
    if call.quant_block_size != CHANNELS:
        raise UnsupportedError(f"quant_block_size must be {CHANNELS}, got {call.quant_block_size}")
    if not isinstance(call.kv_cache_dtype, str):
        raise TypeError(f"kv_cache_dtype must be a string, got {call.kv_cache_dtype!r}")
    if "mx" in call.kv_cache_dtype or "fp4" in call.kv_cache_dtype:
        raise UnsupportedError(f"kv_cache_dtype must mean one float32 scale for each key, got {call.kv_cache_dtype!r}")
    return _checked_write(call, "power of two" if call.kv_cache_dtype == "ue8m0" else "quotient")


def _checked_store(call: Store) -> Write:
    check_integer("page_size", call.page_size, least=1)
    write = _checked_write(call, "reciprocal")
    if write.page_size != call.page_size:
        raise ValueError(f"page_size must be index_k_with_scale's, {write.page_size}, got {call.page_size}")
    return write


def _checked_gather(call: Gather) -> Any:
    """Returns the page size."""
    page_size = checked_page_size("kv_cache", call.kv_cache)
    device, fp8 = call.kv_cache.device, (torch.float8_e4m3fn, torch.uint8)
    check_tensor("dst_k", call.dst_k, ("N", "channels"), fp8, device, (torch.float8_e4m3fnuz,))
    _check_channels("dst_k", call.dst_k)
    rows, scale_types = call.dst_k.shape[0], (torch.uint8, torch.float32)
    if getattr(call.dst_scale, "dtype", None) == torch.float32:
        check_strided("dst_scale", call.dst_scale, (rows,), scale_types, device)
    else:
        check_tensor("dst_scale", call.dst_scale, (rows, SCALE_BYTES), scale_types, device)
    check_strided("block_table", call.block_table, ("B", "width"), (torch.int32,), device)
    check_strided("cu_seq_lens", call.cu_seq_lens, (call.block_table.shape[0] + 1,), (torch.int32,), device)
    return page_size


def _plan_gather(plan: Plan, call: Gather) -> None:
    page_size = _checked_gather(call)
    scales = call.dst_scale if call.dst_scale.ndim == 2 else call.dst_scale[:, None].view(torch.uint8)
    codes = call.dst_k.view(torch.uint8)
    _PATHS.build(plan, Read(call.kv_cache, codes, scales, call.block_table, call.cu_seq_lens, page_size))


def _trace_quantize(call: Quantize) -> None:
    _checked_quantize(call)
    ops.indexer_k_quant_and_cache.default(*call)


def _trace_store(call: Store) -> None:
    _checked_store(call)
    ops.fused_store_index_k_cache.default(*call)


def _trace_gather(call: Gather) -> None:
    _checked_gather(call)
    # Inductor would copy a view of another dtype that an op writes to, and cannot copy FP8 before sm_89.
    keeps_dtype = call.dst_k.dtype == torch.uint8 or torch.compiler.is_compiling()
    codes = call.dst_k if keeps_dtype else call.dst_k.view(torch.uint8)
    ops.gather_k_cache.default(call.kv_cache, codes, call.dst_scale, call.block_table, call.cu_seq_lens)


QUANTIZE = Operation(
    Quantize,
    lambda plan, call: _PATHS.build(plan, _checked_quantize(call)),
    _trace_quantize,
    growing=("k", "kv_cache", "slot_mapping"),
)
STORE = Operation(
    Store,
    lambda plan, call: _PATHS.build(plan, _checked_store(call)),
    _trace_store,
    growing=("key", "index_k_with_scale", "out_cache_loc"),
)
GATHER = Operation(Gather, _plan_gather, _trace_gather, growing=Gather._fields)

torch.library.define(
    add_op_namespace_prefix("indexer_k_quant_and_cache"),
    "(Tensor k, Tensor(a!) cache, Tensor slots, int block_size, str scale_format) -> ()",
)
torch.library.define(
    add_op_namespace_prefix("fused_store_index_k_cache"),
    "(Tensor key, Tensor(a!) cache, Tensor slots, int page_size) -> ()",
)
torch.library.define(
    add_op_namespace_prefix("gather_k_cache"),
    "(Tensor cache, Tensor(a!) codes, Tensor(b!) scales, Tensor table, Tensor bounds) -> ()",
)


@torch.library.impl(add_op_namespace_prefix("indexer_k_quant_and_cache"), "default")
def _quantize(*arguments: Any) -> None:
    QUANTIZE.run(Quantize(*arguments))


@torch.library.impl(add_op_namespace_prefix("fused_store_index_k_cache"), "default")
def _store(*arguments: Any) -> None:
    STORE.run(Store(*arguments))


@torch.library.impl(add_op_namespace_prefix("gather_k_cache"), "default")
def _gather(*arguments: Tensor) -> None:
    GATHER.run(Gather(*arguments))


@torch.library.register_fake(add_op_namespace_prefix("indexer_k_quant_and_cache"))
@torch.library.register_fake(add_op_namespace_prefix("fused_store_index_k_cache"))
@torch.library.register_fake(add_op_namespace_prefix("gather_k_cache"))
def _fake(*_: object) -> None:
    return None
