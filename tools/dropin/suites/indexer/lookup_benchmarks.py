"""The one call in `dropin check` and `dropin bench`. A peer is DeepGEMM's logits, and then a library's top-k."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from ...problem import Case, Problem
from ...workload import Call, Curve, Peer, Workload
from .lookup import Select, SelectPaged

_PAGE_SIZE = 64
# Peers break ties in their own ways.
_MOST_DISTANCE = 1e-3

# (lengths, k, offsets or a table) -> (logits) -> indices
TopK = Callable[[Tensor, int, Tensor], Callable[[Tensor], Tensor]]


def _flashinfer(lengths: Tensor, k: int, places: Tensor) -> Callable[[Tensor], Tensor]:
    peer = import_module("flashinfer")
    if places.ndim == 1:
        return lambda logits: peer.top_k_ragged_transform(logits, places, lengths, k)
    # Its older releases have no page size.
    slots = (places[:, :, None] * _PAGE_SIZE + torch.arange(_PAGE_SIZE, device=places.device)).flatten(1).int()
    return lambda logits: peer.top_k_page_table_transform(logits, slots, lengths, k)


def _sglang(lengths: Tensor, k: int, places: Tensor) -> Callable[[Tensor], Tensor]:
    peer, out = import_module("sglang.kernels.ops.attention.dsv4.topk"), lengths.new_empty(len(lengths), k)
    if places.ndim == 1:
        return lambda x: (peer.topk_transform_ragged_v2(x, lengths, out_offsets=places, out_indices=out), out)[1]
    schedule = peer.plan_topk_v2(lengths)
    return lambda x: (peer.topk_transform_paged_v2(x, lengths, places, out, _PAGE_SIZE, schedule), out)[1]


def _deep_select(lengths: Tensor, k: int, places: Tensor) -> Callable[[Tensor], Tensor]:
    peer = import_module("sglang.kernels.ops.attention.deep_select")
    if places.ndim == 1:
        return lambda logits: peer.topk(logits, k, end=lengths, output_idx_offset=places)[1]
    return lambda logits: peer.topk_page_transform(logits, k, page_table=places, page_size=_PAGE_SIZE, end=lengths)


def _chain_flat(top_k: TopK, deep_gemm: ModuleType, problem: Problem) -> Call:
    q, kv, weights, starts, ends, k, *_ = problem.arguments.values()
    lengths = ends - starts
    choose, width = top_k(lengths, k, starts), int(lengths.max())
    score = partial(deep_gemm.fp8_mqa_logits, q, kv, weights, starts, ends, clean_logits=False)
    # Columns need shifting only where there are several requests.
    score = partial(score, max_seqlen_k=width) if starts.any() else score
    return lambda: [choose(score())[:, None]]


def _chain_paged(top_k: TopK, deep_gemm: ModuleType, problem: Problem) -> Call:
    """Their schedules are made once for all layers, and so are not timed."""
    q, cache, weights, ends, table, k, *_ = problem.arguments.values()
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, _PAGE_SIZE, deep_gemm.get_num_sms())
    choose, width = top_k(ends.flatten(), k, table.repeat_interleave(q.shape[1], 0)), table.shape[1] * _PAGE_SIZE
    score = partial(deep_gemm.fp8_paged_mqa_logits, q, cache, weights, ends, table, schedule, width, clean_logits=False)
    return lambda: [choose(score()).view(*ends.shape, k)]


def _workload(problem: Problem, chain: Callable[..., Call], pairs: int, keys: int) -> Workload:
    q, k = problem.arguments["q"], problem.arguments["k"]
    rivals = {"FlashInfer": _flashinfer, "SGLang": _sglang, "DeepSelect": _deep_select}
    peers = [Peer(f"DeepGEMM+{name}", "deep_gemm", partial(chain, top_k)) for name, top_k in rivals.items()]
    size = q.nbytes + 132 * keys + 4 * k * q[..., 0, 0].numel()
    # FP8 products run at twice the rate by which the limit is reckoned, so they count half.
    flops = pairs * q.shape[-2] * 128
    return Workload(problem, flops, size, peers, unordered=True, most_distance=_MOST_DISTANCE, measure_memory=True)


def prefill(kernel: ModuleType, heads: int, batch: int, queries: int, keys: int, k: int = 2048) -> Workload:
    problem = Select([(queries, keys)] * batch, k, heads, max_seqlen_k=keys).build(kernel)
    return _workload(problem, _chain_flat, batch * queries * (keys - queries // 2), batch * keys)


def decode(kernel: ModuleType, heads: int, batch: int, queries: int, keys: int, k: int = 2048) -> Workload:
    lengths = [keys] if batch == 1 else torch.randint(keys // 2, keys * 3 // 2, (batch,)).tolist()
    problem = SelectPaged(lengths, queries, k, heads).build(kernel)
    return _workload(problem, _chain_paged, queries * sum(lengths), sum(lengths))


def checks(on_gpu: bool) -> dict[str, Case]:
    queries, keys, k = (1000, 20000, 2048) if on_gpu else (5, 100, 16)
    lengths = (keys, 0, k // 2, keys // 3)
    return {
        f"select-prefill-{queries}-{keys}": Select([(queries, keys), (3, 3)], k),
        f"select-decode-b4-{keys}": SelectPaged(lengths, 2, k),
        f"select-dense-bf16-b4-{keys}": SelectPaged(lengths, 1, k, 32, torch.bfloat16, None, as_positions=True),
    }


def benchmarks() -> dict[str, Callable[[ModuleType], Workload]]:
    return {
        "select-prefill-h64-4k-32k": partial(prefill, heads=64, batch=1, queries=4096, keys=32768),
        "select-prefill-h32-4x2k-8k": partial(prefill, heads=32, batch=4, queries=2048, keys=8192),
        "select-prefill-h64-2k-128k": partial(prefill, heads=64, batch=1, queries=2048, keys=131072),
        "select-decode-h64-b128-q1-32k": partial(decode, heads=64, batch=128, queries=1, keys=32768),
        "select-decode-h64-b64-q2-32k": partial(decode, heads=64, batch=64, queries=2, keys=32768),
        "select-decode-h32-b1-q1-128k": partial(decode, heads=32, batch=1, queries=1, keys=131072),
    }


def curves() -> dict[str, Curve]:
    prefills, decodes = partial(prefill, heads=64, batch=1), partial(decode, heads=64, queries=1)
    return {
        "select-prefill-queries": Curve.of(partial(prefills, keys=65536), queries=(1, 40, 500, 2048, 2100)),
        "select-decode-batch": Curve.of(partial(decodes, keys=16384), batch=(1, 7, 64, 140, 512)),
    }
