"""The cache functions' calls: their checks, outputs and registered ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, check_tensor
from .formats import FORMATS, Format, check_page_size, checked_bytes, new_layout, plain_format
from .recognition import new_format, stored_format

_PATHS = Paths(__package__, "portable")


class Quantize(NamedTuple):
    k: AnyTensor
    kv_format: str | None = None


class Append(NamedTuple):
    cache: AnyTensor
    k: AnyTensor
    slots: AnyTensor
    kv_format: str | None = None


class Dequantize(NamedTuple):
    cache: AnyTensor
    kv_format: str | None = None


class Write(NamedTuple):
    """What a path gets, to quantise keys into a cache."""

    cache: Operand
    format: Format
    k: Operand  # [outer, inner, 1, d]
    slots: Operand | None  # without them, the cache's slots in order


class Read(NamedTuple):
    """Likewise, to dequantise every slot into a contiguous k."""

    cache: Operand
    format: Format
    k: Operand


def _check_quantize(call: Quantize) -> Format:
    check_tensor("k", call.k, ("blocks", "page_size", 1, "d"), (torch.bfloat16,))
    key_format = FORMATS[new_format("k's last dimension", call.k.shape[3], call.kv_format)]
    check_page_size("k", call.k)
    return key_format


def _plan_quantize(plan: Plan, call: Quantize) -> Operand:
    key_format = _check_quantize(call)
    shape, strides = new_layout(key_format, *call.k.shape[:2])
    cache = plan.empty((shape[0] * strides[0],), torch.uint8).as_strided(shape, strides)
    _PATHS.build(plan, Write(cache, key_format, call.k, None))
    return cache


def _trace_quantize(call: Quantize) -> Tensor:
    _check_quantize(call)
    return ops.quantize_k_cache.default(*call)


def _checked_append(call: Append) -> tuple[AnyTensor, Format]:
    k = call.k
    check_tensor("k", k, ("tokens", 1, "d"), (torch.bfloat16,))
    head_dim = plain_format("k's last dimension", k.shape[2]).head_dim
    key_format = FORMATS[stored_format(call.cache, call.kv_format, head_dim)]
    check_tensor("slots", call.slots, (k.shape[0],), (torch.int32, torch.int64), k.device)
    return checked_bytes("k_cache", call.cache, key_format, k.device), key_format


def _plan_append(plan: Plan, call: Append) -> None:
    _PATHS.build(plan, Write(*_checked_append(call), call.k[:, None], call.slots))


def _trace_append(call: Append) -> None:
    ops.append_k_cache.default(_checked_append(call)[0], call.k, call.slots, call.kv_format)


def _checked_dequantize(call: Dequantize) -> tuple[AnyTensor, Format]:
    key_format = FORMATS[stored_format(call.cache, call.kv_format)]
    return checked_bytes("k_cache", call.cache, key_format, call.cache.device), key_format


def _new_keys(cache: AnyTensor, key_format: Format) -> AnyTensor:
    return cache.new_empty((*cache.shape[:3], key_format.head_dim), dtype=torch.bfloat16)


def _plan_dequantize(plan: Plan, call: Dequantize) -> Operand:
    cache, key_format = _checked_dequantize(call)
    k = _new_keys(cache, key_format)
    _PATHS.build(plan, Read(cache, key_format, k))
    return k


def _trace_dequantize(call: Dequantize) -> Tensor:
    return ops.dequantize_k_cache.default(_checked_dequantize(call)[0], call.kv_format)


QUANTIZE = Operation(Quantize, _plan_quantize, _trace_quantize, growing=Quantize._fields)
APPEND = Operation(Append, _plan_append, _trace_append, growing=Append._fields)
DEQUANTIZE = Operation(Dequantize, _plan_dequantize, _trace_dequantize, growing=Dequantize._fields)

torch.library.define(add_op_namespace_prefix("quantize_k_cache"), "(Tensor k, str? kv_format=None) -> Tensor")
torch.library.define(
    add_op_namespace_prefix("append_k_cache"), "(Tensor(a!) cache, Tensor k, Tensor slots, str? kv_format=None) -> ()"
)
torch.library.define(add_op_namespace_prefix("dequantize_k_cache"), "(Tensor cache, str? kv_format=None) -> Tensor")


@torch.library.impl(add_op_namespace_prefix("quantize_k_cache"), "default")
def _quantize(k: Tensor, kv_format: str | None = None) -> Tensor:
    return QUANTIZE.run(Quantize(k, kv_format))


@torch.library.register_fake(add_op_namespace_prefix("quantize_k_cache"))
def _fake_quantize(k: Tensor, kv_format: str | None = None) -> Tensor:
    key_format = _check_quantize(Quantize(k, kv_format))
    return k.new_empty_strided(*new_layout(key_format, k.shape[0], k.shape[1]), dtype=torch.uint8)


@torch.library.impl(add_op_namespace_prefix("append_k_cache"), "default")
def _append(cache: Tensor, k: Tensor, slots: Tensor, kv_format: str | None = None) -> None:
    APPEND.run(Append(cache, k, slots, kv_format))


@torch.library.register_fake(add_op_namespace_prefix("append_k_cache"))
def _fake_append(*_: object) -> None:
    return None


@torch.library.impl(add_op_namespace_prefix("dequantize_k_cache"), "default")
def _dequantize(cache: Tensor, kv_format: str | None = None) -> Tensor:
    return DEQUANTIZE.run(Dequantize(cache, kv_format))


@torch.library.register_fake(add_op_namespace_prefix("dequantize_k_cache"))
def _fake_dequantize(cache: Tensor, kv_format: str | None = None) -> Tensor:
    return _new_keys(cache, FORMATS[stored_format(cache, kv_format)])
