"""Variable-length attention's cases of `dropin bench`, beside torch's own attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...problem import OUTPUT_GRADIENT, Problem
from ...workload import Call, Peer, Workload
from .cases import Strides, with_strides
from .varlen import offsets, varlen_problem


def _bind_sdpa(backend: str, attention: ModuleType, problem: Problem) -> Call:
    """The sequences are equally long, so they can be a batch."""

    def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_qo: Tensor, causal: bool, **_: Any) -> list[Tensor]:
        q, k, v = (x.unflatten(0, (len(cu_seqlens_qo) - 1, -1)).transpose(1, 2) for x in (q, k, v))
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return [out.transpose(1, 2).flatten(0, 1)]

    return partial(problem.call_function, attend)


def _bind_varlen_flash(_: ModuleType, problem: Problem) -> Call:
    def attend(causal: bool, **tensors_and_lengths: Any) -> list[Tensor]:
        return [torch.ops.aten._flash_attention_forward(*tensors_and_lengths.values(), 0.0, causal, False)[0]]

    return partial(problem.call_function, attend)


_SDPA_PEERS = [
    Peer(f"SDPA {name}", "torch.nn.attention", partial(_bind_sdpa, f"{name.upper()}_ATTENTION"))
    for name in ("cuDNN", "flash")
]
_VARLEN_FLASH = Peer("torch varlen flash", "torch", _bind_varlen_flash)


def varlen(
    kernel: ModuleType,
    lengths: Sequence[tuple[int, int]],
    heads: int,
    kv_heads: int,
    dims: tuple[int, int],
    train: bool,
    causal: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    strides: Strides = "contiguous",
) -> Workload:
    """`lengths` are each sequence's queries and keys. Training adds the gradients of q, k and v."""
    queries, keys = zip(*lengths, strict=True)
    shapes = [(sum(queries), heads, dims[0]), *((sum(keys), kv_heads, dim) for dim in dims)]
    q, k, v = (with_strides(torch.randn(shape, dtype=dtype) / 10, strides) for shape in shapes)
    # FlashMLA's absolute bound suits a key's gradient of the usual size, not one that sums a thousand times more rows.
    grad = torch.randn(len(q), heads, dims[1], dtype=dtype) / (10 * max(len(q) / len(k), 1) ** 0.5)
    # In the order of torch's operator.
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v}
    arguments |= {"cu_seqlens_qo": offsets(queries), "cu_seqlens_kv": offsets(keys)}
    arguments |= {"max_seqlen_qo": max(queries), "max_seqlen_kv": max(keys), "causal": causal}
    problem = varlen_problem(arguments, grad if train else None)
    if heads == kv_heads:
        problem = replace(problem, row_arguments=("q", "k", "v", OUTPUT_GRADIENT), row_dimension=1, sampled_rows=2)
    scores = sum(n * m - causal * min(n, m) * (n - min(n, m) / 2) for n, m in lengths)
    channels = 4 * dims[0] + 3 * dims[1] if train else sum(dims)
    size = sum(x.nbytes for x in (q, k, v, grad)) * (3 if train else 1)
    # SDPA's diagonal starts at the first key, whereas ours ends at the last.
    is_a_batch = len(set(lengths)) == 1 and (queries == keys or not causal)
    peers = _SDPA_PEERS if is_a_batch else [_VARLEN_FLASH]
    # torch's kernels may fault on tensors that are not aligned, which would end the whole run.
    return Workload(problem, 2 * scores * heads * channels, size, peers if strides == "contiguous" else [])


def _two_long(kernel: ModuleType, kv_heads: int, head_dim: int, train: bool) -> Workload:
    return replace(varlen(kernel, [(8192, 8192)] * 2, 32, kv_heads, (head_dim, 128), train), use_graph=False)


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    return {
        f"varlen-{step}-h32-kv{kv_heads}-d{head_dim}": partial(
            _two_long, kv_heads=kv_heads, head_dim=head_dim, train=step == "train"
        )
        for kv_heads, head_dim in ((32, 128), (4, 128), (32, 192))
        for step in ("forward", "train")
    }
