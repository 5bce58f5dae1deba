# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""From a product's float32 sums to its results: each expert's alphas, and the activation. Gluon calls these too."""

import triton
import triton.language as tl

from .layer import Weights

_TWICE_GELU = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi), since 1 + tanh(u) is 2 sigmoid(2 u)


@triton.jit
def load_alpha(weights: Weights, expert: tl.tensor, column: tl.tensor, ENDING: tl.constexpr) -> tl.tensor:
    if ENDING.alphas == 1:
        return tl.load(weights.alpha + expert)
    else:
        return tl.where(column % 2 == 0, tl.load(weights.alpha + 2 * expert), tl.load(weights.alpha + 2 * expert + 1))


@triton.jit
def _activation(x: tl.tensor, ENDING: tl.constexpr) -> tl.tensor:
    if ENDING.activation == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    elif ENDING.activation == "silu":
        return x / (1 + tl.exp(-x))
    else:
        return x / (1 + tl.exp(-(x + 0.044715 * x * x * x) * _TWICE_GELU))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, ENDING: tl.constexpr) -> tl.tensor:
    """`gate` may be None. A NaN stays one."""
    if limit is not None:
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        if gate is not None:
            gate = tl.where(gate > limit, limit, gate)
    if gate is not None:
        return _activation(gate, ENDING) * up
    elif ENDING.activation is not None:
        return _activation(up, ENDING)
    else:
        return up


@triton.jit
def end(values: tl.tensor, limit: tl.tensor, ENDING: tl.constexpr) -> tl.tensor:
    """Of [column, row] with their alphas. A gate halves the columns, and in Gluon a thread must hold both of a pair."""
    if ENDING.alphas == 1:
        return activate(None, values, limit, ENDING)
    else:
        gate, up = values.reshape(values.shape[0] // 2, 2, values.shape[1]).permute(0, 2, 1).split()
        return activate(gate, up, limit, ENDING)
