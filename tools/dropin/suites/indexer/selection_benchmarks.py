"""Top-k's cases for `dropin check`, `dropin bench` and its sweeps."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...problem import Case, Problem
from ...workload import Call, Curve, Peer, Workload
from .selection import PATTERNS, TopK

_PAGE = 64
_PREFILL = TopK("ragged", 4096, 32768, 2048, lengths="causal")
_DECODE = TopK("paged", 128, 49152, 2048, page_size=_PAGE)
_ONE_ROW = TopK("paged", 1, 131072, 2048, lengths="full", page_size=_PAGE)


def _operands(problem: Problem) -> tuple[Tensor, Tensor, int, Any, Any]:
    """The scores, the lengths and k; and then the table or the offsets, the other being None."""
    given = problem.arguments
    return given["input"], given["lengths"], given["k"], given.get("src_page_table"), given.get("offsets")


def _slots(table: Tensor) -> Tensor:
    return (table[:, :, None] * _PAGE + torch.arange(_PAGE, dtype=table.dtype, device=table.device)).flatten(1)


def _bind_torch(_: ModuleType, problem: Problem) -> Call:
    """It is spared the masking, and so needs rows of at least k."""
    scores, lengths, k, table, offsets = _operands(problem)
    positions = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    masked = scores.masked_fill(positions >= lengths[:, None], -math.inf)
    results = positions + offsets[:, None] if table is None else _slots(table)
    return lambda: [results.gather(1, masked.topk(k, sorted=False).indices)]


def _bind_flashinfer(flashinfer: ModuleType, problem: Problem) -> Call:
    """Releases without `page_size` take a slot for each token."""
    scores, lengths, k, table, offsets = _operands(problem)
    if table is None:
        return lambda: [flashinfer.top_k_ragged_transform(scores, offsets, lengths, k)]
    slots = _slots(table)
    return lambda: [flashinfer.top_k_page_table_transform(scores, slots, lengths, k)]


def _bind_sglang(sglang: ModuleType, problem: Problem) -> Call:
    scores, lengths, k, table, offsets = _operands(problem)
    out = lengths.new_empty(len(scores), k)
    if table is None:
        call = partial(sglang.topk_transform_ragged_v2, scores, lengths, out_offsets=offsets, out_indices=out)
    else:
        plan = sglang.plan_topk_v2(lengths)
        call = partial(sglang.topk_transform_paged_v2, scores, lengths, table, out, _PAGE, plan)
    return lambda: (call(), [out])[1]


def _bind_deep_select(deep_select: ModuleType, problem: Problem) -> Call:
    scores, lengths, k, table, offsets = _operands(problem)
    if table is None:
        return lambda: [deep_select.topk(scores, k, end=lengths, output_idx_offset=offsets)[1]]
    return lambda: [deep_select.topk_page_transform(scores, k, page_table=table, page_size=_PAGE, end=lengths)]


_PEERS = [
    Peer("torch.topk", "torch", _bind_torch),
    Peer("FlashInfer", "flashinfer", _bind_flashinfer),
    Peer("SGLang", "sglang.kernels.ops.attention.dsv4.topk", _bind_sglang),
    Peer("DeepSelect", "sglang.kernels.ops.attention.deep_select", _bind_deep_select),
]


def select(kernel: ModuleType, case: TopK, **changes: Any) -> Workload:
    case = replace(case, **changes)
    problem = case.build(kernel)
    share = {"full": 1, "mixed": 0.75, "causal": 1 - case.rows / case.columns / 2}[case.lengths]
    size = case.rows * (share * case.columns * case.dtype.itemsize + 4 * case.k)
    # Each peer breaks ties its own way.
    has_ties = case.dtype != torch.float32 or tuple(case.patterns) != ("normal",)
    return Workload(problem, flops=0, bytes=size, peers=[] if has_ties else _PEERS, unordered=True)


def checks(on_gpu: bool) -> dict[str, Case]:
    rows, columns, k = (512, 32768, 2048) if on_gpu else (len(PATTERNS), 300, 32)
    return {
        f"topk-ragged-{rows}x{columns}": TopK("ragged", rows, columns, k, tuple(PATTERNS), has_starts=True),
        f"topk-paged-4x{4 * columns}": TopK("paged", 4, 4 * columns, k, lengths="edges", page_size=_PAGE),
    }


def benchmarks() -> dict[str, Callable[[ModuleType], Workload]]:
    cases = {"topk-prefill-4k-32k": _PREFILL, "topk-decode-b128-32k": _DECODE, "topk-decode-b1-128k": _ONE_ROW}
    return {name: partial(select, case=case) for name, case in cases.items()}


def _with_pattern(kernel: ModuleType, pattern: str) -> Workload:
    return select(kernel, _DECODE, patterns=(pattern,))


def curves() -> dict[str, Curve]:
    return {
        "topk-rows": Curve.of(partial(select, case=_DECODE), rows=(1, 4, 16, 17, 33, 64, 128, 133, 256, 600, 2048)),
        "topk-one-row-length": Curve.of(partial(select, case=_ONE_ROW), columns=(4096, 8192, 32768, 131072, 2**20)),
        "topk-prefill-length": Curve.of(partial(select, case=_PREFILL), columns=(6144, 8192, 16384, 32768, 65536)),
        "topk-k": Curve.of(partial(select, case=_PREFILL), k=(512, 1024, 2048, 4096)),
        "topk-scores": Curve.of(
            _with_pattern, grows=False, pattern=("normal", "clustered", "equal", "rising", "bursts")
        ),
    }
