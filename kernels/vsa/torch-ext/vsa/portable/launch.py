"""Binding the portable kernels to a call's tensors."""

from torch import Tensor
from triton import next_power_of_2

from .. import _runtime
from ..shared.slabs import Bound
from ..shared.strided import strided
from ..shared.tiles import Gradient, Outputs
from . import kernels


def _options(q: Tensor, accumulators: int) -> dict[str, int]:
    device, dim = _runtime.describe_device(q.device), q.shape[3]
    channels = max(next_power_of_2(dim), 16)
    is_nvidia = device.backend == "cuda"
    return {
        "DIM": dim,
        "CHANNELS": channels,
        "num_warps": 8 if is_nvidia and accumulators * channels > 128 else 4,
        # A plan's entries are loaded before the rows that they name, so it takes three stages to prefetch those.
        "num_stages": 3 if is_nvidia and device.shared_memory > 128 << 10 else 1,
    }


def attention(q: Tensor, k: Tensor, v: Tensor, outputs: Outputs) -> Bound:
    return Bound(kernels.attend_tile, (*map(strided, (q, k, v)), outputs), _options(q, 1))


def gradients(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor, statistics: Tensor, used_rows: Tensor, sizes: Tensor,
    dq: Gradient, dk: Gradient, dv: Gradient,
) -> tuple[Bound, Bound]:  # fmt: skip
    queries, keys = (strided(q), strided(grad)), (strided(k), strided(v))
    return (
        Bound(kernels.query_gradient, (*queries, *keys, statistics, used_rows, dq), _options(q, 1)),
        Bound(kernels.key_gradients, (*keys, *queries, statistics, q.shape[2], sizes, dk, dv), _options(q, 2)),
    )
