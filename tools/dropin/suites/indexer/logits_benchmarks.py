"""The logits' rows in `dropin check` and `dropin bench`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ...problem import Case, Problem
from ...workload import Call, Curve, Peer, Workload
from .logits import Decode, Prefill

_KEY_BYTES = 132


def _deep_gemm(peer: ModuleType, problem: Problem) -> Call:
    """Its schedule is made once for all layers, and so is not timed."""
    arguments = dict(problem.arguments)
    if "schedule_meta" in arguments:
        lengths, page_size = arguments["context_lens"], arguments["kv_cache"].shape[1]
        arguments["schedule_meta"] = peer.get_paged_mqa_logits_metadata(lengths, page_size, peer.get_num_sms())
    call = partial(getattr(peer, problem.function), *arguments.values())
    return lambda: [call()]


def _workload(problem: Problem, written: Tensor, keys: int) -> Workload:
    q, weights, pairs = problem.arguments["q"], problem.arguments["weights"], int(written.sum())
    # FP8 products run at twice the rate by which the limit is reckoned, so they count half.
    flops, size = pairs * q.shape[-2] * q.shape[-1], q.nbytes + weights.nbytes + _KEY_BYTES * keys + 4 * pairs
    peers = [Peer("DeepGEMM", "deep_gemm", _deep_gemm)]
    return Workload(replace(problem, written=written), flops, size, peers, compared_elements=written)


def prefill(kernel: ModuleType, heads: int, batch: int, queries: int, keys: int) -> Workload:
    case = Prefill(queries, keys, batch, heads, cleans=False, coarse=False)
    (starts, ends), key = case.bounds(), torch.arange(batch * keys)
    return _workload(case.build(kernel), (starts[:, None] <= key) & (key < ends[:, None]), batch * keys)


def decode(kernel: ModuleType, heads: int, batch: int, queries: int, keys: int, page_size: int = 64) -> Workload:
    lengths = [keys] if batch == 1 else torch.randint(keys // 2, keys * 3 // 2, (batch,)).tolist()
    problem = Decode(lengths, queries, heads, page_size=page_size, cleans=False, coarse=False).build(kernel)
    return _workload(problem, torch.arange(max(lengths)) < problem.arguments["context_lens"].view(-1, 1), sum(lengths))


def checks(on_gpu: bool) -> dict[str, Case]:
    queries, keys = (300, 5000) if on_gpu else (3, 100)
    return {
        f"logits-prefill-2x{queries}-{keys}": Prefill(queries, keys, requests=2, coarse=False),
        f"logits-decode-b4-q2-{keys}": Decode((keys, 0, 1, keys // 3), tokens=2, coarse=False),
    }


def benchmarks() -> dict[str, Callable[[ModuleType], Workload]]:
    return {
        "logits-prefill-h64-4k-32k": partial(prefill, heads=64, batch=1, queries=4096, keys=32768),
        "logits-prefill-h32-4x2k-8k": partial(prefill, heads=32, batch=4, queries=2048, keys=8192),
        "logits-decode-h64-b128-q1-32k": partial(decode, heads=64, batch=128, queries=1, keys=32768),
        "logits-decode-h64-b64-q2-32k": partial(decode, heads=64, batch=64, queries=2, keys=32768),
        "logits-decode-h32-b1-q1-128k": partial(decode, heads=32, batch=1, queries=1, keys=131072),
    }


def curves() -> dict[str, Curve]:
    prefills = partial(prefill, heads=64, batch=1, queries=512, keys=16384)
    decodes = partial(decode, heads=64, batch=32, queries=1, keys=16384)
    return {
        "logits-prefill-queries": Curve.of(prefills, queries=(1, 9, 100, 1056, 1100, 4096)),
        "logits-prefill-heads": Curve.of(prefills, heads=(8, 32, 48, 64, 128)),
        "logits-decode-batch": Curve.of(decodes, batch=(1, 7, 64, 140, 512)),
        "logits-decode-queries": Curve.of(decodes, queries=(1, 2, 3, 4, 8)),
        "logits-decode-page-size": Curve.of(decodes, grows=False, page_size=(1, 16, 64, 256)),
    }
