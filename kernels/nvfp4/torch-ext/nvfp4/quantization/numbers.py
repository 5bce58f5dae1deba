# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""e2m1 and e4m3 on raw bits, since most GPUs have no instructions for them."""

import triton
import triton.language as tl

E2M1_EXCESS = tl.constexpr(0x4B000000)  # the bits of 2^23


@triton.jit
def widen_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes to float16, exactly."""
    bits = codes.to(tl.uint16)
    # With its fields in float16's places, a code reads 2^8 too small, subnormals included.
    half = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits + (bits & 0x80)) << 7)
    return half.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def widen_e2m1(nibbles: tl.tensor) -> tl.tensor:
    """The low four bits to float16, exactly."""
    bits = nibbles.to(tl.uint16)
    return (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def round_to_e4m3(magnitude: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The nearest e4m3 value to a float32 that is not negative, with ties to even, and its byte."""
    clamped = tl.minimum(magnitude, 448.0)
    binade = tl.maximum(clamped, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    # Floats near this one lie as far apart as e4m3's values do in the binade, so the addition rounds.
    coarse = (binade + (20 << 23)).to(tl.float32, bitcast=True)
    rounded = (clamped + coarse) - coarse
    return rounded, (rounded * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True) >> 7


@triton.jit
def round_to_e2m1(magnitude: tl.tensor) -> tl.tensor:
    """E2M1_EXCESS plus the code nearest to a float32 that is not negative, with ties to the even code."""
    clamped = tl.minimum(magnitude, 6.0)
    # Codes lie on a concave curve of three straight pieces. Floats near 2^23 are integers, so each sum rounds once.
    INTEGERS: tl.constexpr = 2.0**23
    below_two, below_four = clamped * 2.0 + INTEGERS, clamped + (INTEGERS + 2)
    code = tl.minimum(tl.minimum(below_two, below_four), clamped * 0.5 + (INTEGERS + 4))
    return code.to(tl.uint32, bitcast=True)
