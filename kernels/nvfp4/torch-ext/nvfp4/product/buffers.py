"""The address of one of a program's buffers in shared memory, for PTX."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor, tensor

from .._runtime.gluon import address_of


@gluon.constexpr_function
def _larger_bytes(buffer: gl.shared_memory_descriptor_type, stages: gl.tuple_type) -> int:
    own, *sizes = (math.prod(kind.shape) * kind.element_ty.primitive_bitwidth // 8 for kind in (buffer, *stages.types))
    assert sizes.count(own) == 1, "buffers of one size may lie in either order"
    return sum(size for size in sizes if size > own)


@gluon.jit
def address_in(stages: gl.tuple, buffer: shared_memory_descriptor) -> tensor:
    """`stages` holds all of them."""
    return address_of(buffer, _larger_bytes(buffer.type, stages.type))
