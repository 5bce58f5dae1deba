"""The cases of `dropin bench`. Every sparse index is valid, and distinct within its row."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ...workload import Call, Peer, Workload
from . import varlen_benchmarks
from .cases import decode_problem, prefill_problem, with_gradients
from .dense import dense_problem, in_fp8

_SWEPT_BATCHES = (1, 2, 3, 5, 8, 13, 17, 24, 33, 37, 50, 64, 67, 74, 100, 128, 133, 199, 256)
_COMPARED_FORMATS = (
    "V4",
    "V41_INTERLEAVED",
    "V41_SPLIT",
    "V41_FP4_INTERLEAVED",
    "V41_FP4_SPLIT",
    "V32_NO_ROPE",
    "NVFP4",
)


def _bind_flash_mla(peer: ModuleType, problem: Problem) -> Call:
    options = {name: value for name, value in problem.arguments.items() if name != "batch_invariant"}
    leading: tuple[str, ...] = ("q", "kv", "indices", "sm_scale")
    if problem.function == "flash_mla_with_kvcache":
        leading = ("q", "k_cache", "block_table", "cache_seqlens", "head_dim_v", "tile_scheduler_metadata")
        options["tile_scheduler_metadata"] = peer.get_mla_metadata()[0]
    positional = [options.pop(name) for name in leading]
    # Only `out`: this build's statistics are base-2 logarithms.
    return lambda: [getattr(peer, problem.function)(*positional, **options)[0]]


def _bind_flash_mla_fp8(peer: ModuleType, problem: Problem) -> Call:
    options = dict(problem.arguments)
    _, tokens, heads, _ = options["q"].shape
    schedule = peer.get_mla_metadata(options["cache_seqlens"], tokens * heads, 1, is_fp8_kvcache=True)
    options["tile_scheduler_metadata"], options["num_splits"] = schedule
    return lambda: [peer.flash_mla_with_kvcache(**options)[0]]


# DeepSeek's CUDA kernels, as SGLang builds them.
_FLASH_MLA = Peer("FlashMLA", "sgl_kernel.flash_mla", _bind_flash_mla)


def _peers(heads: int) -> list[Peer]:
    """FlashMLA's sparse kernels take 64 or 128 heads."""
    return [_FLASH_MLA] if heads in (64, 128) else []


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


def prefill_training(kernel: ModuleType, heads: int, head_dim: int, topk: int, **sizes: int) -> Workload:
    """The forward pass, and the gradients of q, kv and the sink."""
    forward = prefill(kernel, heads, head_dim, topk, **sizes)
    grad = _randn(len(forward.problem.arguments["q"]), heads, 512) / 10
    return Workload(
        with_gradients(forward.problem, ("q", "kv", "attn_sink"), grad),
        flops=forward.flops * (4 * head_dim + 3 * 512) / (head_dim + 512),
        bytes=3 * forward.bytes,
        peers=[],
        use_graph=False,
        measure_memory=True,
    )


def dense(
    kernel: ModuleType, batch: int, heads: int, s_q: int, context: int, batch_invariant: bool = False
) -> Workload:
    lengths = torch.randint(context // 2, context * 3 // 2, (batch,), dtype=torch.int32)
    pages = -(-int(lengths.max()) // 64)
    problem = dense_problem(
        kernel, unit=10, q=_randn(batch, s_q, heads, 576), k_cache=_randn(batch * pages, 64, 1, 576),
        block_table=torch.randperm(batch * pages).int().view(batch, pages), cache_seqlens=lengths, causal=True,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    tokens = int(lengths.sum())
    size = 2 * (tokens * 576 + batch * s_q * heads * 1088)
    return Workload(problem, flops=2 * tokens * s_q * heads * 1088, bytes=size, peers=[_FLASH_MLA])


def dense_fp8(kernel: ModuleType, **sizes: Any) -> Workload:
    plain = dense(kernel, **sizes)
    outputs = plain.problem.arguments["q"][..., :512].nbytes
    peers = [Peer(_FLASH_MLA.name, _FLASH_MLA.module, _bind_flash_mla_fp8)]
    # FlashMLA rounds the softmax's weights to FP8.
    problem = in_fp8(kernel, plain.problem, as_vllm=not sizes.get("batch_invariant"))
    return Workload(problem, plain.flops, (plain.bytes + outputs) // 2, peers, most_distance=0.1)


def decode(
    kernel: ModuleType,
    batch: int,
    heads: int,
    head_dim: int,
    topk: int,
    extra_topk: int = 0,
    arbitrary_scales: bool = False,
    context: int = 16384,
    is_fp8: bool = True,
    batch_invariant: bool = False,
    formats: tuple[str, str] | None = None,
) -> Workload:
    """`formats` are those of the main and the extra cache, which the kernel's own writer then fills."""
    s_q = 2
    q, sink = _randn(batch, s_q, heads, head_dim).clamp(-1, 1), torch.randn(heads) + math.log(topk + extra_topk)
    starts = torch.arange(batch, dtype=torch.int32)[:, None, None] * context

    def scope(count: int, page_size: int, number: int) -> tuple[Tensor, Tensor]:
        indices = _distinct(batch * s_q, context, count).view(batch, s_q, count) + starts
        if is_fp8 and formats is None:
            return _fp8_cache(batch * context, head_dim, page_size, arbitrary_scales), indices
        keys = _randn(batch * context // page_size, page_size, 1, head_dim).div_(10)
        return keys if formats is None else kernel.quantize_k_cache(keys, kv_format=formats[number]), indices

    cache, indices = scope(topk, 256 if extra_topk else 64, 0)
    extra_cache, extra_indices = scope(extra_topk, 64, 1) if extra_topk else (None, None)
    problem = decode_problem(
        kernel, q=q, k_cache=cache, indices=indices, attn_sink=sink,
        extra_k_cache=extra_cache, extra_indices_in_kvcache=extra_indices, batch_invariant=batch_invariant,
    )  # fmt: skip
    if formats is not None:
        problem.arguments["kv_format"] = formats[0]
    read = indices.unique().numel() * cache[0, 0].nbytes
    if extra_cache is not None and extra_indices is not None:
        read += extra_indices.unique().numel() * extra_cache[0, 0].nbytes
    return Workload(
        problem,
        flops=2 * batch * s_q * (topk + extra_topk) * heads * (head_dim + 512),
        bytes=read + 2 * batch * s_q * heads * (head_dim + 512),
        peers=_peers(heads) if is_fp8 and formats is None else [],
    )


def _format_cases() -> dict[str, Callable[[ModuleType], Workload]]:
    """Every newer format beside V4. FP4 lies in the extra cache, if there is one, as V4.1 has it."""
    cases: dict[str, Callable[[ModuleType], Workload]] = {}
    for batch, heads, topk, extra_topk in ((128, 128, 2048, 0), (128, 64, 128, 512), (64, 128, 128, 1024)):
        shape = f"b{batch}-h{heads}-k{topk}" + (f"+{extra_topk}" if extra_topk else "")
        for name in _COMPARED_FORMATS:
            cases[f"format-{shape}-{name.lower().replace('_', '-')}"] = partial(
                decode, batch=batch, heads=heads, head_dim=576 if name == "NVFP4" else 512, topk=topk,
                extra_topk=extra_topk, formats=(name.replace("_FP4", "") if extra_topk else name, name),
            )  # fmt: skip
    return cases


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    v32 = partial(decode, heads=128, head_dim=576, topk=2048)
    model1 = partial(decode, head_dim=512, topk=128)
    decodes = {
        "dense-b128-h16-q1-8k": partial(dense, batch=128, heads=16, s_q=1, context=8192),
        "dense-b128-h128-q2-8k": partial(dense, batch=128, heads=128, s_q=2, context=8192),
        "dense-b4-h16-q2-32k": partial(dense, batch=4, heads=16, s_q=2, context=32768),
        **{f"sparse-b{batch}-h128-d576-k2048": partial(v32, batch=batch) for batch in (2, 128)},
    }
    return {
        **decodes,
        **{f"{name}-fp8": partial(dense_fp8, **case.keywords) for name, case in decodes.items() if case.func is dense},
        **{f"{name}-invariant": partial(case, batch_invariant=True) for name, case in decodes.items()},
        **varlen_benchmarks.cases(),
        "prefill-train-h128-d576-k2048": partial(prefill_training, heads=128, head_dim=576, topk=2048),
        "prefill-h128-d576-k2048": partial(prefill, heads=128, head_dim=576, topk=2048),
        "prefill-h64-d512-k512": partial(prefill, heads=64, head_dim=512, topk=512),
        "prefill-h128-d512-k1024": partial(prefill, heads=128, head_dim=512, topk=1024),
        "sparse-b128-h64-d512-k128+512": partial(model1, batch=128, heads=64, extra_topk=512),
        "sparse-b64-h128-d512-k128+1024": partial(model1, batch=64, heads=128, extra_topk=1024),
        "sparse-b128-h128-d576-k2048-any-scale": partial(v32, batch=128, arbitrary_scales=True),
        "sparse-b128-h128-d576-k2048-bf16": partial(v32, batch=128, is_fp8=False),
        "sparse-b128-h16-d576-k2048": partial(v32, batch=128, heads=16),
        **{f"sparse-b{batch}-h128-d576-k2048": partial(v32, batch=batch) for batch in _SWEPT_BATCHES},
        **_format_cases(),
    }
