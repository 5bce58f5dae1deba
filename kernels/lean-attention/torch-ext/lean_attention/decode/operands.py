"""The inputs that every attention call shares: checked, and in a form that can cross a registered op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._runtime import ANY_FLOAT, ANY_INTEGER, AnyTensor, UnsupportedError, check_integer, check_number, check_tensor
from ..limits import FLOATS, LARGEST_HEAD_SIZE, SINK_DTYPES
from .call import Decode, Forward
from .scales import as_float, check_cap, check_range, checked_scale

FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float8_e4m3fnuz: "e4m3fnuz"}
FP8_DTYPES = {name: dtype for dtype, name in FP8_FORMATS.items()}
_AUX_DTYPES = (*FLOATS, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
# The fields of `Operands`, which end the arguments of each op.
OPERANDS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, str kv_format, Tensor kv_indptr, Tensor kv_indices, float scale, float v_scale,"
    " Tensor? k_factor, Tensor? v_factor, float logit_cap, Tensor? sinks, int temperature_len, str score_mod_key,"
    " Tensor? aux"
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
    k_factor: AnyTensor  # a k_scale given as a tensor, which multiplies `scale`
    v_factor: AnyTensor  # likewise
    logit_cap: float
    sinks: AnyTensor
    temperature_len: int
    score_mod_key: str
    aux: AnyTensor

    @classmethod
    def plain(cls, q: Any, k: Any, v: Any, indptr: Any, indices: Any, scale: Any, cap: Any, sinks: Any) -> "Operands":
        """With no FP8, value scale, temperature or `score_mod`."""
        return cls(q, k, v, "", indptr, indices, scale, 1.0, None, None, cap, sinks, 0, "", None)

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.v.shape[2]

    def as_given(self) -> tuple[Any, ...]:
        """The first fields of a `Decode` or a `Forward` that has these operands."""
        k, v = self.k, self.v
        if self.kv_format:
            k, v = k.view(FP8_DTYPES[self.kv_format]), v.view(FP8_DTYPES[self.kv_format])
        k_scale = 1.0 if self.k_factor is None else self.k_factor
        v_scale = self.v_scale if self.v_factor is None else self.v_factor
        scores = self.scale, k_scale, v_scale, self.logit_cap, self.sinks, self.temperature_len
        return self.q, k, v, self.kv_indptr, self.kv_indices, *scores, self.score_mod_key, self.aux


def check_operands(call: Decode | Forward, k_name: str, v_name: str, k_scale_name: str = "k_scale") -> Operands:
    """`sm_scale` is the caller's to check; None stands for the usual one."""
    q, k, v, kv_indptr, kv_indices, sinks = call.q, call.k, call.v, call.kv_indptr, call.kv_indices, call.sinks
    check_tensor("q", q, ("batch", "heads", "d"), FLOATS, lacking=ANY_FLOAT)
    batch, heads, head_size = q.shape
    device = q.device
    check_tensor(k_name, k, ("slots", "kv_heads", head_size), (q.dtype, *FP8_FORMATS), device, ANY_FLOAT)
    slots, kv_heads, _ = k.shape
    check_tensor(v_name, v, (slots, kv_heads, "d_v"), (k.dtype,), device, ANY_FLOAT)
    check_heads(heads, kv_heads, head_size, v.shape[2], k_name, v_name)
    check_rows("kv_indptr", kv_indptr, batch + 1, (), (torch.int32,), device, ANY_INTEGER)
    check_tensor("kv_indices", kv_indices, ("tokens",), (torch.int32, torch.int64), device, ANY_INTEGER)
    k_scale, k_factor = checked_scale(k_scale_name, call.k_scale, device)
    v_scale, v_factor = checked_scale("v_scale", call.v_scale, device)
    scale = (head_size**-0.5 if call.sm_scale is None else as_float(call.sm_scale)) * k_scale
    check_range("sm_scale * k_scale" if k_scale_name == "k_scale" else k_scale_name, scale)
    check_range("v_scale", v_scale)
    check_number("logit_cap", call.logit_cap)
    logit_cap = max(float(call.logit_cap), 0.0)
    if logit_cap > 0:
        check_cap(logit_cap, scale)
    xai_temperature_len = call.xai_temperature_len
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), SINK_DTYPES, device, ANY_FLOAT)
    check_integer("xai_temperature_len", xai_temperature_len)
    if xai_temperature_len == 1:
        raise ValueError("xai_temperature_len must be at least 2, or at most 0 for none, got 1, whose logarithm is 0")
    if call.score_mod_key:
        check_rows("aux_tensors[0]", call.aux, batch, (heads, "r"), _AUX_DTYPES, device, ANY_FLOAT)

    kv_format = FP8_FORMATS.get(k.dtype, "")
    scores = scale, v_scale, k_factor, v_factor, logit_cap, sinks, max(int(xai_temperature_len), 0)
    return Operands(
        q, as_bytes(k), as_bytes(v), kv_format, kv_indptr, kv_indices, *scores, call.score_mod_key, call.aux
    )


def as_bytes(cache: AnyTensor) -> AnyTensor:
    """If it is FP8."""
    return cache.view(torch.uint8) if cache.dtype in FP8_FORMATS else cache


def check_heads(heads: int, kv_heads: int, head_size: int, value_size: int, k_name: str, v_name: str) -> None:
    for name, size in (("q", head_size), (v_name, value_size)):
        if not 1 <= size <= LARGEST_HEAD_SIZE:
            error = UnsupportedError if size else ValueError
            raise error(f"{name}'s last dimension must be from 1 to {LARGEST_HEAD_SIZE}, got {size}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's heads must be a multiple of {k_name}'s, got {heads} and {kv_heads}")


def checked_scoring(scale_name: str, scale: Any, cap_name: str, cap: Any, head_size: int) -> tuple[float, float]:
    """A scale that is a number or None for the usual one, and a cap that is 0 for none."""
    if scale is not None:
        check_number(scale_name, scale)
    scale = head_size**-0.5 if scale is None else as_float(scale)
    check_range(scale_name, scale)
    check_number(cap_name, cap)
    cap = max(float(cap), 0.0)
    if cap > 0:
        check_cap(cap, scale, cap_name)
    return scale, cap


def refuse_gradients(call: Any) -> None:
    for name, x in zip(call._fields, call, strict=True):
        if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"decoding has no gradient, got {name} with requires_grad=True outside torch.no_grad()"
            )


def check_rows(
    name: str,
    tensor: AnyTensor,
    rows: int,
    row_shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    lacking: Sequence[torch.dtype] = (),
) -> None:
    """Require at least `rows` rows. A server allocates once, for its largest batch."""
    check_tensor(name, tensor, ("rows", *row_shape), dtypes, device, lacking)
    if tensor.shape[0] < rows:
        raise ValueError(f"{name} must have a length of at least {rows}, got shape {list(tensor.shape)}")
