"""The two orders of dimensions. Ops take and return the caller's order; launches see BHSD views."""

from typing import TypeVar

from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, None, Tensor | None)


def as_bhsd(tensor: MaybeTensor, bshd: bool) -> MaybeTensor:
    return tensor.transpose(1, 2) if bshd and tensor is not None else tensor
