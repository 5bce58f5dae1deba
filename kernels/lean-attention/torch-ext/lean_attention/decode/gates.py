"""SGLang's answers to when Lean should run, and on how many programs. The kernels themselves consult neither."""

import math
import os

import torch

from .._runtime import checked_flag

_LEAN_BLOCK_M = 16

_GRID_VARIABLE = "SGLANG_FORCE_LEAN_GRID_CU_MULT"
_MULTIPROCESSORS_WITHOUT_A_GPU = 304
_AMD_CHIPLETS = 8
_SMALLEST_MLA_BATCH = 8
_SHORTEST_CONTEXT = 4096


def lean_capture_policy(num_q_heads: int, kv_group_num: int, batch: int, is_mla: bool = False) -> bool:
    """Whether SGLang puts Lean into a CUDA graph, whose lengths are unknown at capture."""
    if checked_flag("is_mla", is_mla):
        return batch >= _SMALLEST_MLA_BATCH
    return _head_tiles(num_q_heads, kv_group_num) >= 4 and batch >= 16


def lean_decode_seqlen_gate(
    num_q_heads: int, kv_group_num: int, batch: int, seq_lens_sum: int | None, is_mla: bool = False
) -> bool:
    """Whether SGLang runs Lean in an eager step. False when the lengths are unknown to the host."""
    is_mla = checked_flag("is_mla", is_mla)
    if batch <= 0 or seq_lens_sum is None:
        return False
    average = seq_lens_sum / batch
    if is_mla:
        return batch >= _SMALLEST_MLA_BATCH and average >= _SHORTEST_CONTEXT
    tiles = _head_tiles(num_q_heads, kv_group_num)
    if tiles >= 16:
        base, divisor = 16384, batch // 2
    elif tiles >= 4:
        base, divisor = 65536, batch // 2
    else:
        base, divisor = 131072, batch // 4
    return average >= max(_SHORTEST_CONTEXT, base // max(1, divisor))


def _lean_decode_launch_params(num_kv_heads: int, kv_group_num: int) -> tuple[int, bool, int]:
    """`(programs, xcd_remap, num_xcds)`. Allocate Lean's scratch for that many programs."""
    multiprocessors = _MULTIPROCESSORS_WITHOUT_A_GPU
    if torch.cuda.is_available():
        multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    programs = max(1, round(multiprocessors * _grid_multiplier()))
    if torch.version.hip and num_kv_heads % _AMD_CHIPLETS == 0 and kv_group_num <= _LEAN_BLOCK_M:
        return max(1, programs // _AMD_CHIPLETS) * _AMD_CHIPLETS, True, _AMD_CHIPLETS
    return programs, False, 1


def _head_tiles(num_q_heads: int, kv_group_num: int) -> int:
    return math.ceil(num_q_heads / min(_LEAN_BLOCK_M, max(1, kv_group_num)))


def _grid_multiplier() -> float:
    text = os.environ.get(_GRID_VARIABLE) or "1"
    try:
        multiplier = float(text)
    except ValueError:
        multiplier = math.nan
    if not math.isfinite(multiplier):
        raise ValueError(f"{_GRID_VARIABLE} must be a finite number, got {text!r}")
    return multiplier
