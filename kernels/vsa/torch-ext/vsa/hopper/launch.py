"""Which calls the Hopper kernels take, and binding them to a call's tensors."""

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..shared.plan import TILE
from ..shared.slabs import Bound
from ..shared.strided import Strided, strided
from ..shared.tiles import Gradient, Outputs
from . import backward, forward
from .fetch import PAIR_LAYOUT, tile_layout

_TILE_LAYOUT = tile_layout(4)


def can_attend(q: Tensor, k: Tensor) -> bool:
    """A descriptor cannot be empty, and its coordinates have 32 bits."""
    return q.shape[3] in (64, 128) and 0 < q.shape[:3].numel() < 2**30 and k.numel() > 0


def _aligned(x: Tensor) -> Strided:
    """Copying costs far less than attending without TMA. Triton knows only of strides that are multiples of 16."""
    steps = [stride for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
    if x.data_ptr() % 16 or any(step == 0 or step % 16 for step in steps) or x.stride(2) >= 2**30:
        x = x.clone(memory_format=torch.contiguous_format)
    return strided(x)


def _described(x: Strided) -> tuple[TensorDescriptor, Strided]:
    shape = list(x.data.shape)
    strides = [stride or shape[3] for stride in x[1:]]
    return TensorDescriptor(x.data, shape, [*strides, 1], [1, 1, TILE.value, shape[3]], _TILE_LAYOUT), x


def _options(q: Tensor) -> dict[str, int]:
    return {"DIM": q.shape[3], "num_warps": 4}


def attention(q: Tensor, k: Tensor, v: Tensor, outputs: Outputs) -> Bound:
    arguments = (_aligned(q), *_described(_aligned(k)), *_described(_aligned(v)), outputs)
    # Three programs to a multiprocessor, or four at the smaller head size.
    return Bound(forward.attend_tile, arguments, _options(q) | {"maxnreg": 168 if q.shape[3] == 128 else 128})


def gradients(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor, statistics: Tensor, used_rows: Tensor, sizes: Tensor,
    dq: Gradient, dk: Gradient, dv: Gradient,
) -> tuple[Bound, Bound]:  # fmt: skip
    queries, keys, values, grads = map(_aligned, (q, k, v, grad))
    pairs = TensorDescriptor.from_tensor(statistics, [2 * TILE.value], PAIR_LAYOUT.value)
    for_queries = (queries, grads, *_described(keys), *_described(values), statistics, used_rows, dq)
    for_keys = (keys, values, *_described(queries), *_described(grads), pairs, statistics, q.shape[2], sizes, dk, dv)
    return Bound(backward.query_gradient, for_queries, _options(q)), Bound(
        backward.key_gradients, for_keys, _options(q)
    )
