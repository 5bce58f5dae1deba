"""The cases of `dropin bench`: decode over a full pool whose slots are in random order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...loading import load
from ...problem import Problem
from ...workload import Call, Peer, Workload
from .cases import Attention, Route, forward_problem
from .inputs import lean_buffers, split_k_buffers
from .model_caches import Dense, Paged

_HEAD_SIZE = 128
_PAGE_SIZE = 64
_SPLITS = (8, 64)
_SGLANG = "sglang.kernels.ops.attention.decode_attention"
_FLASHINFER_WORKSPACE_BYTES = 256 << 20
_ROUTES: dict[str, Route] = {"": "simple", "-invariant": "invariant"}
_RAGGED = [131072, 32768, *range(512, 3400, 97)]


def _bind_sglang(splits: int, peer: ModuleType, problem: Problem) -> Call:
    q = problem.arguments["q"]
    arguments = {name: value for name, value in problem.arguments.items() if "lean" not in name}
    with q.device:
        return replace(problem, arguments=arguments | split_k_buffers(q.shape, splits)).bind(peer)


def _bind_flashinfer(peer: ModuleType, problem: Problem) -> Call:
    """Its planning runs on the host, before the timed call."""
    q, k, v, indptr, indices = (problem.arguments[n] for n in ("q", "k_buffer", "v_buffer", "kv_indptr", "kv_indices"))
    workspace = q.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = peer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    last_page_lengths = indptr.new_ones(len(q))
    wrapper.plan(
        indptr, indices, last_page_lengths, q.shape[1], k.shape[1], _HEAD_SIZE, 1,
        q_data_type=q.dtype, kv_data_type=k.dtype,
    )  # fmt: skip
    return lambda: [wrapper.run(q, (k[:, None], v[:, None]))]


def _sglang(splits: int) -> Peer:
    return Peer(f"SGLang {splits} splits", _SGLANG, partial(_bind_sglang, splits))


def decode(
    kernel: ModuleType,
    heads: int,
    kv_heads: int,
    lengths: Sequence[int],
    kv_dtype: torch.dtype = torch.bfloat16,
    splits: int | None = None,
) -> Workload:
    """Lean beside every peer; or with `splits`, split-K beside SGLang's at that count."""
    tokens = sum(lengths)
    q = torch.randn(len(lengths), heads, _HEAD_SIZE, dtype=torch.bfloat16)
    k, v = (torch.randn(tokens, kv_heads, _HEAD_SIZE, dtype=torch.bfloat16).to(kv_dtype) for _ in range(2))
    buffers = split_k_buffers(q.shape, splits or _SPLITS[0])
    if splits:
        peers = [_sglang(splits)]
    else:
        peers = [*map(_sglang, _SPLITS), Peer("FlashInfer", "flashinfer", _bind_flashinfer)]
        buffers |= lean_buffers(kernel._lean_decode_launch_params(kv_heads, heads // kv_heads)[0], _HEAD_SIZE)
    arguments = {"q": q, "k_buffer": k, "v_buffer": v, "o": torch.empty_like(q), **buffers}
    arguments |= {"kv_indptr": torch.tensor([0, *lengths]).cumsum(0).int(), "kv_indices": torch.randperm(tokens).int()}
    arguments |= {"sm_scale": _HEAD_SIZE**-0.5, "k_scale": 1.0, "v_scale": 1.0}
    problem = forward_problem("decode_attention_fwd", arguments, is_split=bool(splits))
    workload = Workload(problem, flops=4 * tokens * heads * _HEAD_SIZE, bytes=k.nbytes + v.nbytes, peers=peers)
    # SGLang rounds the queries and the softmax weights to FP8, which moves its result by several percent.
    return replace(workload, most_distance=0.1) if k.element_size() == 1 else workload


def _bind_flash_mla(_: ModuleType, problem: Problem) -> Call:
    """It gets the same keys in pages of 64, and in q's dtype: its dense FP8 decode needs FP8 queries."""
    given, mla = problem.arguments, load("flash-mla")
    q, bounds = given["q"], given["kv_indptr"]
    lengths = bounds.diff()
    with q.device:
        pages = -(-lengths // _PAGE_SIZE)
        table = (pages.cumsum(0) - pages)[:, None] + torch.arange(int(pages.max()))
        request, token = (torch.arange(int(lengths.max())) < lengths[:, None]).nonzero(as_tuple=True)
        cache = q.new_zeros(int(pages.sum()), _PAGE_SIZE, *given["k_cache"].shape[1:])
    slots = given["kv_indices"][bounds[request] + token]
    keys = given["k_cache"].float()[slots] * given["v_scale"]
    cache[table[request, token // _PAGE_SIZE], token % _PAGE_SIZE] = keys.to(q.dtype)
    scale = given["sm_scale"] * given["k_scale"] / given["v_scale"]
    arguments = q[:, None], cache, table.int(), lengths, given["v_cache"].shape[2], mla.get_mla_metadata()[0]
    return lambda: [mla.flash_mla_with_kvcache(*arguments, softmax_scale=scale)[0][:, 0]]


def _bind_cudnn(attention: ModuleType, problem: Problem) -> Call:
    q, k, v, scale = (problem.arguments[name] for name in ("q", "k_cache", "v_cache", "sm_scale"))

    def attend() -> list[torch.Tensor]:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
        return [out.transpose(1, 2)]

    return attend


def _workload(problem: Problem, case: Any, tokens: int, peers: Sequence[Peer] = ()) -> Workload:
    widths, cache = case.head_size + (case.value_size or case.head_size), problem.arguments["k_cache"]
    is_latent = cache.data_ptr() == problem.arguments["v_cache"].data_ptr()
    token_bytes = case.kv_heads * (case.head_size if is_latent else widths) * cache.element_size()
    return Workload(problem, flops=2 * tokens * case.heads * widths, bytes=tokens * token_bytes, peers=peers)


def simple(kernel: ModuleType, case: Attention) -> Workload:
    """`decode_attention`, which for MLA has our own flash-mla beside it."""
    is_latent = (case.layout, case.head_size, case.route) == ("mla", 576, "simple")
    peers = [Peer("our flash-mla", "dropin", _bind_flash_mla)] if is_latent else []
    return _workload(case.build(kernel), case, sum(case.lengths), peers)


def dense(kernel: ModuleType, case: Dense) -> Workload:
    peers = [Peer("SDPA cuDNN", "torch.nn.attention", _bind_cudnn)]
    return _workload(case.build(kernel), case, case.batch * case.tokens, peers)


def paged(kernel: ModuleType, case: Paged) -> Workload:
    return _workload(case.build(kernel), case, sum(case.lengths))


def _simple_cases() -> dict[str, Callable[[ModuleType], Workload]]:
    """Lean beside batch invariance."""
    mla = partial(Attention, "simple", kv_heads=1, head_size=576, value_size=512, layout="mla")
    models = {
        "d128": partial(Attention, "simple", heads=32, kv_heads=8),
        "d256": partial(Attention, "simple", heads=16, kv_heads=4, head_size=256),
        "mla-h16": partial(mla, heads=16),
        "mla-h128": partial(mla, heads=128),
    }
    batches = {"b1-32k": [32768], "b64-2k": [2048] * 64, "ragged": _RAGGED}
    long_mla = {
        f"simple-mla-h{heads}{suffix}-b64-4k": partial(simple, case=mla([4096] * 64, heads=heads, kv_dtype=kv_dtype))
        for heads in (16, 128)
        for suffix, kv_dtype in (("", None), ("-fp8", torch.float8_e4m3fn))
    }
    return long_mla | {
        f"simple-{model}-{batch}{suffix}": partial(simple, case=replace(make(lengths), route=route))
        for model, make in models.items()
        for batch, lengths in batches.items()
        for suffix, route in _ROUTES.items()
    }


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    qwen, llama = partial(decode, heads=28, kv_heads=4), partial(decode, heads=32, kv_heads=8)
    lean = {
        "qwen-b1-8k": partial(qwen, lengths=[8192]),
        "qwen-b1-128k": partial(qwen, lengths=[131072]),
        "llama-b8-32k": partial(llama, lengths=[32768] * 8),
        "llama-b128-1k": partial(llama, lengths=[1024] * 128),
        "llama-ragged": partial(llama, lengths=_RAGGED),
        "llama-ragged-fp8": partial(llama, lengths=_RAGGED, kv_dtype=torch.float8_e4m3fn),
    }
    split_k = {f"{name}-split{n}": partial(case, splits=n) for name, case in lean.items() for n in _SPLITS}
    return {**lean, **split_k, **_simple_cases()}
