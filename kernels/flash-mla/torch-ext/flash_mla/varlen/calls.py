"""What a path is given to plan: a checked call, with the tensors of one direction."""

from typing import NamedTuple

from .._runtime import AnyTensor, Operand


class Call(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    q_offsets: AnyTensor
    k_offsets: AnyTensor
    scale: float
    causal: bool


class Forward(NamedTuple):
    call: Call
    out: Operand
    lse: Operand  # contiguous [h_q, total_q]


class Backward(NamedTuple):
    call: Call
    grad: Operand  # of `out`; contiguous and aligned
    lse_grad: Operand
    out: Operand  # contiguous
    lse: Operand  # contiguous [h_q, total_q]
    dq: Operand
    dk: Operand
    dv: Operand
