"""A score's *key* is an int32 that sorts as the score does, with both zeros alike and every NaN lowest."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(0x7F800000)
NAN = tl.constexpr(-0x7F800001)


@triton.jit
def key_of(bits: tl.tensor) -> tl.tensor:
    """From the bits of a float32."""
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > INFINITY, NAN, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def bits_of(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, -key | -0x80000000, key)
