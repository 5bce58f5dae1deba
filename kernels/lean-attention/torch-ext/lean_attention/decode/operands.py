"""The inputs that every attention call shares: checked, and in a form that can cross a registered op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._runtime import AnyTensor, check_integer, check_number, check_tensor
from ..limits import FLOATS, LARGEST_HEAD_SIZE
from .call import Decode, Forward

_FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float8_e4m3fnuz: "e4m3fnuz"}
_FP8_DTYPES = {name: dtype for dtype, name in _FP8_FORMATS.items()}
_AUX_DTYPES = (*FLOATS, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
# The kernels multiply a scale or a cap by up to 2**6, for the temperature and the change of base, in float32.
_LARGEST_FACTOR = 2.0**120

# The fields of `Operands`, which end the arguments of each op.
OPERANDS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, str kv_format, Tensor kv_indptr, Tensor kv_indices, float scale, float v_scale,"
    " float logit_cap, Tensor? sinks, int temperature_len, str score_mod_key, Tensor? aux"
)


class Operands(NamedTuple):
    q: AnyTensor
    k: AnyTensor  # FP8 as uint8, since not every compiler pass takes FP8 tensors
    v: AnyTensor
    kv_format: str
    kv_indptr: AnyTensor
    kv_indices: AnyTensor
    scale: float
    v_scale: float
    logit_cap: float
    sinks: AnyTensor
    temperature_len: int
    score_mod_key: str
    aux: AnyTensor

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.v.shape[2]

    def as_given(self) -> tuple[Any, ...]:
        """The first fields of a `Decode` or a `Forward` that has these operands."""
        k, v = self.k, self.v
        if self.kv_format:
            k, v = k.view(_FP8_DTYPES[self.kv_format]), v.view(_FP8_DTYPES[self.kv_format])
        scores = self.scale, 1.0, self.v_scale, self.logit_cap, self.sinks, self.temperature_len
        return self.q, k, v, self.kv_indptr, self.kv_indices, *scores, self.score_mod_key, self.aux


def check_operands(call: Decode | Forward, k_name: str, v_name: str, k_scale_name: str = "k_scale") -> Operands:
    """`sm_scale` is the caller's to check; None stands for the usual one."""
    q, k, v, kv_indptr, kv_indices, sinks = call.q, call.k, call.v, call.kv_indptr, call.kv_indices, call.sinks
    sm_scale, k_scale, v_scale, logit_cap = call.sm_scale, call.k_scale, call.v_scale, call.logit_cap
    xai_temperature_len = call.xai_temperature_len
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
    check_number(k_scale_name, k_scale)
    check_number("v_scale", v_scale)
    check_number("logit_cap", logit_cap)
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), (*FLOATS, torch.float64), device)
    check_integer("xai_temperature_len", xai_temperature_len)
    if xai_temperature_len == 1:
        raise ValueError("xai_temperature_len must be at least 2, or at most 0 for none, got 1, whose logarithm is 0")
    if call.score_mod_key:
        check_rows("aux_tensors[0]", call.aux, batch, (heads, "r"), _AUX_DTYPES, device)

    kv_format = _FP8_FORMATS.get(k.dtype, "")
    if kv_format:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    scale = (head_size**-0.5 if sm_scale is None else float(sm_scale)) * float(k_scale)
    v_scale, logit_cap = float(v_scale), max(float(logit_cap), 0.0)
    _check_range("sm_scale * k_scale" if k_scale_name == "k_scale" else k_scale_name, scale)
    _check_range("v_scale", v_scale)
    if logit_cap > 0:
        _check_range("logit_cap", logit_cap)
        if logit_cap * _LARGEST_FACTOR < max(abs(scale), 1.0):
            raise ValueError(f"logit_cap is too small to divide a scale of {scale} by in float32, got {logit_cap}")
    scores = scale, v_scale, logit_cap, sinks, max(int(xai_temperature_len), 0)
    return Operands(q, k, v, kv_format, kv_indptr, kv_indices, *scores, call.score_mod_key, call.aux)


def _check_range(name: str, value: float) -> None:
    if not -_LARGEST_FACTOR <= value <= _LARGEST_FACTOR:
        raise ValueError(f"{name} must be at most 2**120 in magnitude, got {value}")


def check_rows(
    name: str,
    tensor: AnyTensor,
    rows: int,
    row_shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    """Require at least `rows` rows. A server allocates once, for its largest batch."""
    check_tensor(name, tensor, ("rows", *row_shape), dtypes, device)
    if tensor.shape[0] < rows:
        raise ValueError(f"{name} must have a length of at least {rows}, got shape {list(tensor.shape)}")
