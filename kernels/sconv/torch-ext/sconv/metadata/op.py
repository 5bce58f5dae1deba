"""The two fused calls. Each ends in the six tensors to fill, which are all None unless the caller gave them."""

from typing import Any, NamedTuple

import torch

from .._runtime import ANY_INTEGER, AnyTensor, Paths, check_strided, check_tensor, is_tensor
from ..operands import INDICES, check_covers, checked_count
from ..writing import writing_operation
from .keys import HIS_ONES, HIS_PREFIX, HIS_SEQ_MINUS_EXT, HIS_ZEROS, KEYS


class Decode(NamedTuple):
    batch: int
    slots: AnyTensor
    query_start_loc: AnyTensor = None
    has_initial_state: AnyTensor = None
    cache_mask: AnyTensor = None
    safe_idx: AnyTensor = None
    cu: AnyTensor = None
    si: AnyTensor = None


class Extend(NamedTuple):
    batch: int
    tokens: int
    slots: AnyTensor
    mode: Any
    lengths: AnyTensor
    seen: AnyTensor
    length: Any  # of every sequence, in mode HIS_ONES
    query_start_loc: AnyTensor = None
    has_initial_state: AnyTensor = None
    cache_mask: AnyTensor = None
    safe_idx: AnyTensor = None
    cu: AnyTensor = None
    si: AnyTensor = None


def _checked_decode(call: Decode) -> Decode:
    batch = checked_count("B", call.batch)
    check_tensor("cache_indices", call.slots, (batch,), INDICES, lacking=ANY_INTEGER)
    return Decode(batch, call.slots, *_outputs(call, batch, batch))


def checked_counts(batch: int, tokens: int, slots: AnyTensor) -> tuple[int, int]:
    batch, tokens = checked_count("B", batch), checked_count("T", tokens)
    check_covers("cache_indices", slots, batch, INDICES)
    return batch, tokens


def _checked_extend(call: Extend) -> Extend:
    batch, tokens = checked_counts(call.batch, call.tokens, call.slots)
    is_many = is_tensor(call.mode) and call.mode.numel() != 1
    if is_many or call.mode not in (HIS_ZEROS, HIS_PREFIX, HIS_SEQ_MINUS_EXT, HIS_ONES):
        raise ValueError(f"his_mode must be 0, 1, 2 or 3, got {call.mode!r}")
    mode, device, outputs = int(call.mode), call.slots.device, _outputs(call, batch, tokens)
    if mode == HIS_ONES:
        length = checked_count("draft_token_num", call.length)
        checked_count("B * draft_token_num", batch * length)
        return Extend(batch, tokens, call.slots, mode, None, None, length, *outputs)
    check_covers("extend_seq_lens", call.lengths, batch, INDICES, device)
    if not call.lengths.is_contiguous():
        raise ValueError(f"extend_seq_lens must be contiguous, got strides {call.lengths.stride()}")
    if mode != HIS_ZEROS:
        check_covers("his_src", call.seen, batch, INDICES, device)
    seen = None if mode == HIS_ZEROS else call.seen
    return Extend(batch, tokens, call.slots, mode, call.lengths, seen, None, *outputs)


def _outputs(call: Decode | Extend, batch: int, tokens: int) -> list[AnyTensor]:
    forms = (
        ((batch + 1,), torch.int32),
        ((batch,), torch.bool),
        ((batch, 1, 1), torch.bool),
        ((batch,), torch.int64),
        ((batch + 1,), torch.int64),
        ((tokens,), torch.int32),
    )
    if call.si is None:
        return [call.slots.new_empty(shape, dtype=dtype) for shape, dtype in forms]
    given = [call.query_start_loc, call.has_initial_state, call.cache_mask, call.safe_idx, call.cu, call.si]
    for key, tensor, (shape, dtype) in zip(KEYS, given, forms, strict=True):
        check_strided(f"out['{key}']", tensor, shape, (dtype,), call.slots.device)
        if not tensor.is_contiguous():
            raise ValueError(f"out['{key}'] must be contiguous, got strides {tensor.stride()}")
    return given


def _results(call: Decode | Extend) -> tuple[AnyTensor, AnyTensor, dict[str, AnyTensor]]:
    meta = {"cache_mask": call.cache_mask, "safe_idx": call.safe_idx, "cu": call.cu, "si": call.si}
    return call.query_start_loc, call.has_initial_state, meta


_PATHS = Paths(__package__, "portable")
_OUTPUTS = (
    "Tensor(a!) query_start_loc, Tensor(b!) has_initial_state, Tensor(c!) cache_mask, Tensor(d!) safe_idx, "
    "Tensor(e!) cu, Tensor(f!) si"
)

DECODE = writing_operation(
    "decode_metadata",
    f"SymInt batch, Tensor slots, {_OUTPUTS}",
    Decode,
    _PATHS,
    _checked_decode,
    growing=Decode._fields,
    results=_results,
)
EXTEND = writing_operation(
    "extend_metadata",
    "SymInt batch, SymInt tokens, Tensor slots, SymInt his_mode, Tensor? lengths, Tensor? seen, "
    f"SymInt? length, {_OUTPUTS}",
    Extend,
    _PATHS,
    _checked_extend,
    growing=("batch", "tokens", "slots", "lengths", "seen", *KEYS),
    results=_results,
)
