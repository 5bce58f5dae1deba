"""The cases of `dropin bench`: Wan's shapes, with heads of 128 channels and tiles of 4 x 4 x 4."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from ...problem import OUTPUT_GRADIENT, Problem
from ...workload import Call, Peer, Workload
from .cases import QKV
from .inputs import Strides, exactly_pooled, lay_out, real_slots, tile_sizes
from .problems import attention_problem, pooling_problem, topk_problem

_HEAD_SIZE = 128
_BLOCK = 64
_FASTVIDEO = "fastvideo_kernel"


def _bind_operator(use_triton: str, peer: ModuleType, problem: Problem) -> Call:
    def attend(**arguments: Any) -> Any:
        with mock.patch.dict(os.environ, FASTVIDEO_VSA_TRITON=use_triton):
            return peer.video_sparse_attn(*arguments.values())

    return partial(problem.call_function, attend)


def _bind_stage(peer: ModuleType, problem: Problem) -> Call:
    return lambda: [getattr(peer, problem.function)(*problem.arguments.values())]


_OPERATOR_PEERS = [
    Peer("FastVideo CUDA", _FASTVIDEO, partial(_bind_operator, "0")),
    Peer("FastVideo Triton", _FASTVIDEO, partial(_bind_operator, "1")),
]
_STAGE_PEERS = [Peer("FastVideo Triton", f"{_FASTVIDEO}.ops", _bind_stage)]


def operator(
    kernel: ModuleType,
    heads: int,
    grid: Sequence[int],
    topk: int,
    train: bool,
    dim: int = _HEAD_SIZE,
    tile: Sequence[int] = (4, 4, 4),
    dtype: torch.dtype = torch.bfloat16,
    strides: Strides = "contiguous",
) -> Workload:
    """All of `video_sparse_attn`; in training, with the gradients of q, k and v."""
    sizes, block = tile_sizes(grid, tile), math.prod(tile)
    real = real_slots(sizes, block)
    q, k, v, gate, grad = (
        lay_out(torch.randn(1, heads, len(real), dim, dtype=dtype) * real, strides) for _ in range(5)
    )
    # At real sizes only the last head is judged. Its means are as large as the others', but leave no near ties.
    for x in q, k:
        x[:, -1:] = exactly_pooled(1, 1, sizes, block, dim, spread=sizes[:, None, None] ** -0.5)
    # In the order of the signature.
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "variable_block_sizes": sizes, "q_variable_block_sizes": sizes}
    arguments |= {"topk": topk, "block_size": tile, "compress_attn_weight": gate}
    problem = attention_problem("video_sparse_attn", arguments, grad, QKV if train else ())
    by_head = (*QKV, "compress_attn_weight", OUTPUT_GRADIENT)
    return Workload(
        replace(problem, row_arguments=by_head, row_dimension=1, sampled_rows=1),
        flops=4 * heads * len(sizes) * topk * block**2 * dim * (3.5 if train else 1),
        bytes=q.nbytes * (10 if train else 5),
        peers=_OPERATOR_PEERS,
        use_graph=False,
        most_distance=3e-2,  # in the other heads, a peer may break near ties differently
        compared_outputs=len(problem.outputs),
        compared_elements=real,
        measure_memory=True,
    )


def block_mean(kernel: ModuleType, heads: int = 40, tiles: int = 1440, dim: int = _HEAD_SIZE) -> Workload:
    x = torch.randn(1, heads, tiles * _BLOCK, dim, dtype=torch.bfloat16)
    problem = pooling_problem(x, torch.full((tiles,), _BLOCK, dtype=torch.int32), _BLOCK)
    return Workload(problem, flops=0, bytes=x.nbytes * (1 + 1 / _BLOCK), peers=_STAGE_PEERS, measure_memory=True)


def topk_mask(kernel: ModuleType, heads: int = 40, tiles: int = 1440) -> Workload:
    scores = torch.randn(1, heads, tiles, tiles, dtype=torch.bfloat16)
    problem = topk_problem(scores, tiles // 10)
    return Workload(problem, flops=0, bytes=scores.nbytes * 1.5, peers=_STAGE_PEERS, measure_memory=True)


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    models = {
        "1.3b-480p": partial(operator, heads=12, grid=(21, 30, 52), topk=125),
        "14b-720p": partial(operator, heads=40, grid=(21, 45, 80), topk=144),
        "unpadded": partial(operator, heads=12, grid=(24, 32, 52), topk=125),
    }
    operators = {
        f"{step}-{name}": partial(model, train=step == "train")
        for step in ("forward", "train")
        for name, model in models.items()
    }
    return {**operators, "block-mean": block_mean, "topk-mask": topk_mask}
