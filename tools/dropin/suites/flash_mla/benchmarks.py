"""The cases of `dropin bench`. Every index is valid, and distinct within its row."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ...problem import Problem
from ...workload import Call, Peer, Workload
from .cases import decode_problem, prefill_problem

_SWEPT_BATCHES = (1, 2, 3, 5, 8, 13, 17, 24, 33, 37, 50, 64, 67, 74, 100, 128, 133, 199, 256)


def _bind_flash_mla(peer: ModuleType, problem: Problem) -> Call:
    options = dict(problem.arguments)
    leading: tuple[str, ...] = ("q", "kv", "indices", "sm_scale")
    if problem.function == "flash_mla_with_kvcache":
        leading = ("q", "k_cache", "block_table", "cache_seqlens", "head_dim_v", "tile_scheduler_metadata")
        options["tile_scheduler_metadata"] = peer.get_mla_metadata()[0]
    positional = [options.pop(name) for name in leading]
    # Only `out`: this build's statistics are base-2 logarithms.
    return lambda: [getattr(peer, problem.function)(*positional, **options)[0]]


def _peers(heads: int) -> list[Peer]:
    """DeepSeek's CUDA kernels, as SGLang builds them. They take 64 or 128 heads."""
    return [Peer("FlashMLA", "sgl_kernel.flash_mla", _bind_flash_mla)] if heads in (64, 128) else []


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _distinct(rows: int, population: int, count: int) -> Tensor:
    return torch.rand(rows, population).topk(count).indices.int()


def _fp8_cache(tokens: int, head_dim: int, page_size: int, arbitrary_scales: bool) -> Tensor:
    pages = tokens // page_size
    codes = _randn(pages, page_size, head_dim - 64).to(torch.float8_e4m3fn).view(torch.uint8)
    rope = (_randn(pages, page_size, 64) / 10).view(torch.uint8)
    if head_dim == 576:
        shape = (pages, page_size, 4)
        scales = 2.0 ** (torch.rand(shape) - 4 if arbitrary_scales else torch.randint(-4, -2, shape))
        return torch.cat([codes, scales.view(torch.uint8), rope], -1).view(torch.float8_e4m3fn)[:, :, None]
    scales = torch.randint(123, 125, (pages, page_size * 8), dtype=torch.uint8)
    rows = torch.cat([torch.cat([codes, rope], -1).flatten(1), scales], 1)
    rows = torch.nn.functional.pad(rows, (0, -page_size * 584 % 576))
    return rows[:, : page_size * 584].view(torch.float8_e4m3fn).view(pages, page_size, 1, 584)


def prefill(kernel: ModuleType, heads: int, head_dim: int, topk: int, s_q: int = 4096, s_kv: int = 32768) -> Workload:
    q, kv = _randn(s_q, heads, head_dim) / 10, _randn(s_kv, 1, head_dim) / 10
    indices, sink = _distinct(s_q, s_kv, topk)[:, None], torch.randn(heads) + math.log(topk)
    return Workload(
        prefill_problem(q=q, kv=kv, indices=indices, sm_scale=0.5, attn_sink=sink),
        flops=2 * s_q * topk * heads * (head_dim + 512),
        bytes=2 * (kv.numel() + s_q * heads * (head_dim + 512)),
        peers=_peers(heads),
        use_graph=False,
    )


def decode(
    kernel: ModuleType,
    batch: int,
    heads: int,
    head_dim: int,
    topk: int,
    extra_topk: int = 0,
    arbitrary_scales: bool = False,
    context: int = 16384,
) -> Workload:
    s_q = 2
    q, sink = _randn(batch, s_q, heads, head_dim).clamp(-1, 1), torch.randn(heads) + math.log(topk + extra_topk)
    starts = torch.arange(batch, dtype=torch.int32)[:, None, None] * context

    def scope(count: int, page_size: int) -> tuple[Tensor, Tensor]:
        indices = _distinct(batch * s_q, context, count).view(batch, s_q, count) + starts
        return _fp8_cache(batch * context, head_dim, page_size, arbitrary_scales), indices

    cache, indices = scope(topk, 256 if extra_topk else 64)
    extra_cache, extra_indices = scope(extra_topk, 64) if extra_topk else (None, None)
    problem = decode_problem(
        kernel, q=q, k_cache=cache, indices=indices, attn_sink=sink,
        extra_k_cache=extra_cache, extra_indices_in_kvcache=extra_indices,
    )  # fmt: skip
    slots_read = sum(slots.unique().numel() for slots in (indices, extra_indices) if slots is not None)
    return Workload(
        problem,
        flops=2 * batch * s_q * (topk + extra_topk) * heads * (head_dim + 512),
        bytes=slots_read * cache.shape[-1] + 2 * batch * s_q * heads * (head_dim + 512),
        peers=_peers(heads),
    )


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    v32 = partial(decode, heads=128, head_dim=576, topk=2048)
    model1 = partial(decode, head_dim=512, topk=128)
    return {
        "prefill-h128-d576-k2048": partial(prefill, heads=128, head_dim=576, topk=2048),
        "prefill-h64-d512-k512": partial(prefill, heads=64, head_dim=512, topk=512),
        "prefill-h128-d512-k1024": partial(prefill, heads=128, head_dim=512, topk=1024),
        "sparse-b128-h64-d512-k128+512": partial(model1, batch=128, heads=64, extra_topk=512),
        "sparse-b64-h128-d512-k128+1024": partial(model1, batch=64, heads=128, extra_topk=1024),
        "sparse-b128-h128-d576-k2048-any-scale": partial(v32, batch=128, arbitrary_scales=True),
        "sparse-b128-h16-d576-k2048": partial(v32, batch=128, heads=16),
        **{f"sparse-b{batch}-h128-d576-k2048": partial(v32, batch=batch) for batch in _SWEPT_BATCHES},
    }
