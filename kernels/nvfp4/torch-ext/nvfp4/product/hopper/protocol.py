"""Who signals what, within a program and between the launches of one product.

Within a program there are two rings, whose barriers `_runtime.ring` describes. Each role counts its own items.

| Ring | An item | Claimed and filled by | Received and released by |
|---|---|---|---|
| Weights | One span's codes and scales | The weights' loader | Both warpgroups, once the span is in registers |
| Activations | One or more steps' values | The activations' loader | Both warpgroups, once their products have ended |

Each launch may start while the one before it runs, but for the first.

| Launch | Lets the next one start | Waits for the one before to end |
|---|---|---|
| `arrange_span` | At once | Before it starts |
| `multiply_tiles` | In `follow_earlier_launch` | There too, so only the weights load early |
| `add_splits` | When it ends | Before its first load |

`multiply_few_rows` stands apart: it has no roles and no rings, and overlaps no launch.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.ring import Ring, new_ring

_READERS = constexpr(2)  # the warpgroups


class WeightStages(NamedTuple):
    ring: Ring
    codes: Any
    scales: Any


class ActivationStages(NamedTuple):
    ring: Ring
    x: Any


@gluon.jit
def _stages_for(descriptor: tensor_descriptor, STAGES: constexpr) -> shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def new_stages(
    x: tensor_descriptor,
    codes: tensor_descriptor,
    scales: tensor_descriptor,
    X_STAGES: constexpr,
    WEIGHT_STAGES: constexpr,
) -> tuple[ActivationStages, WeightStages]:
    activations = ActivationStages(new_ring(X_STAGES, _READERS), _stages_for(x, X_STAGES))
    ring = new_ring(WEIGHT_STAGES, _READERS)
    weights = WeightStages(ring, _stages_for(codes, WEIGHT_STAGES), _stages_for(scales, WEIGHT_STAGES))
    fence_async_shared()  # TMA signals the barriers
    return activations, weights


@gluon.jit
def follow_earlier_launch() -> None:
    """For the activations' loader. Only it reads what that launch writes, and no result is stored before it has."""
    gl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], gl.int32, False, 1)
