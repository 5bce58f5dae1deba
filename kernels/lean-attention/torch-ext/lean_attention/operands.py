"""The inputs that every attention call shares: checked, and in a form that can cross a registered op."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import score_mod_registry
from ._runtime import check_number, check_tensor
from .call import Call

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
LARGEST_HEAD_SIZE = 1024

_FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float8_e4m3fnuz: "e4m3fnuz"}
_AUX_DTYPES = (*FLOATS, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

# The fields of `Operands`, which end the arguments of each op.
OPERANDS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, str kv_format, Tensor kv_indptr, Tensor kv_indices, float scale, float v_scale,"
    " float logit_cap, Tensor? sinks, int temperature_len, str score_mod_key, Tensor? aux"
)


class Operands(NamedTuple):
    q: Tensor
    k: Tensor  # FP8 as uint8, since not every compiler pass takes FP8 tensors
    v: Tensor
    kv_format: str
    kv_indptr: Tensor
    kv_indices: Tensor
    scale: float
    v_scale: float
    logit_cap: float
    sinks: Tensor | None
    temperature_len: int
    score_mod_key: str
    aux: Tensor | None

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.v.shape[2]

    def to_call(self, out: Tensor, values_from_keys: bool) -> Call:
        return Call(
            q=self.q,
            k=self.k,
            v=self.v,
            kv_format=self.kv_format,
            values_from_keys=values_from_keys,
            out=out,
            kv_indptr=self.kv_indptr,
            kv_indices=self.kv_indices,
            scale=self.scale,
            v_scale=self.v_scale,
            logit_cap=self.logit_cap,
            sinks=self.sinks,
            temperature_len=self.temperature_len,
            score_mod=score_mod_registry.find(self.score_mod_key),
            aux=self.aux,
        )


def check_operands(
    cache_names: tuple[str, str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float | None,
    k_scale: float,
    v_scale: float,
    logit_cap: float,
    sinks: Tensor | None,
    xai_temperature_len: int,
    score_mod: Any,
    aux_tensors: Sequence[Tensor] | None,
) -> Operands:
    """`scale` is the caller's to check, since its name varies; None stands for the usual one."""
    k_name, v_name = cache_names
    check_tensor("q", q, ("batch", "heads", "d"), FLOATS)
    batch, heads, head_size = q.shape
    device = q.device
    check_tensor(k_name, k, ("slots", "kv_heads", head_size), (q.dtype, *_FP8_FORMATS), device)
    slots, kv_heads, _ = k.shape
    check_tensor(v_name, v, (slots, kv_heads, "d_v"), (k.dtype,), device)
    for name, size in (("q", head_size), (v_name, v.shape[2])):
        if not 1 <= size <= LARGEST_HEAD_SIZE:
            raise ValueError(f"{name}'s last dimension must be from 1 to {LARGEST_HEAD_SIZE}, got {size}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's heads must be a multiple of {k_name}'s, got {heads} and {kv_heads}")
    check_rows("kv_indptr", kv_indptr, batch + 1, (), (torch.int32,), device)
    check_tensor("kv_indices", kv_indices, ("tokens",), (torch.int32, torch.int64), device)
    check_number("k_scale", k_scale)
    check_number("v_scale", v_scale)
    check_number("logit_cap", logit_cap)
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), (*FLOATS, torch.float64), device)
    check_integer("xai_temperature_len", xai_temperature_len)
    if xai_temperature_len == 1:
        raise ValueError("xai_temperature_len must be at least 2, or at most 0 for none, got 1, whose logarithm is 0")

    score_mod_key, aux = "", None
    if score_mod is not None:
        score_mod_key, aux = score_mod_registry.register(score_mod), _only_aux(aux_tensors, q)
    kv_format = _FP8_FORMATS.get(k.dtype, "")
    if kv_format:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    scale = (head_size**-0.5 if scale is None else float(scale)) * float(k_scale)
    return Operands(
        q, k, v, kv_format, kv_indptr, kv_indices, scale, float(v_scale), max(float(logit_cap), 0.0), sinks,
        max(int(xai_temperature_len), 0), score_mod_key, aux,
    )  # fmt: skip


def check_rows(
    name: str,
    tensor: Tensor,
    rows: int,
    row_shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    """Require at least `rows` rows. A server allocates once, for its largest batch."""
    check_tensor(name, tensor, ("rows", *row_shape), dtypes, device)
    if tensor.shape[0] < rows:
        raise ValueError(f"{name} must have a length of at least {rows}, got shape {list(tensor.shape)}")


def check_integer(name: str, value: int, least: int | None = None) -> None:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def _only_aux(aux_tensors: Sequence[Tensor] | None, q: Tensor) -> Tensor:
    if not isinstance(aux_tensors, (list, tuple)):
        raise TypeError(f"score_mod needs aux_tensors to be a list of one tensor, got {type(aux_tensors).__name__}")
    if len(aux_tensors) != 1:
        raise ValueError(f"score_mod needs aux_tensors to hold exactly one tensor, got {len(aux_tensors)}")
    check_rows("aux_tensors[0]", aux_tensors[0], q.shape[0], (q.shape[1], "r"), _AUX_DTYPES, q.device)
    return aux_tensors[0]
