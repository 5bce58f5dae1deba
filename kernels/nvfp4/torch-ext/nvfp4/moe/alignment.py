"""What the Gluon kernels need of the weights and the activations."""

from torch import Tensor

from .._runtime import Operand, Plan
from ..product.words import fault_of_weights, has_aligned_rows
from .layer import Layer


def fault_of_experts(call: Layer) -> str | None:
    return fault_of_weights(call.up.stacked) or fault_of_weights(call.down.stacked)


def aligned_tokens(plan: Plan, call: Layer) -> Operand:
    if has_aligned_rows(call.x):
        return call.x
    copy = call.scratch.take("tokens", call.x.shape, call.x.dtype)
    plan.call(Tensor.copy_, copy, call.x)
    return copy
