# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""e4m3 and e8m0 conversions on raw bytes, since GPUs before sm_89 have no e4m3 type."""

import triton
import triton.language as tl

from .._runtime import Device


def converts_fp8(device: Device) -> bool:
    """Whether the GPU has an instruction that widens e4m3."""
    return device.capability >= 89


@triton.jit
def widen_e4m3(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """uint8 codes to float32, exactly."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # With its fields moved to float16's places, a code reads 2^8 too small, subnormals included.
        bits = codes.to(tl.int32)
        magnitude = bits & 0x7F
        half = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | ((bits & 0x80) << 8)
        values = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def narrow_to_e4m3(values: tl.tensor) -> tl.tensor:
    """float32 within +-448 to uint8 codes, rounding to nearest even."""
    magnitude = tl.abs(values)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Floats near 2^14 lie 2^-9 apart, as e4m3's subnormals do, so the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def saturate_to_e4m3(values: tl.tensor) -> tl.tensor:
    """Any float32 to uint8 codes. An infinity becomes NaN."""
    finite = (values.to(tl.int32, bitcast=True) & 0x7FFFFFFF) < 0x7F800000
    return tl.where(finite, narrow_to_e4m3(tl.minimum(tl.maximum(values, -448.0), 448.0)), 0x7F).to(tl.uint8)


@triton.jit
def widen_e8m0(exponents: tl.tensor) -> tl.tensor:
    """2 ** (exponent - 127) in float32; 255 is NaN."""
    exponents = exponents.to(tl.int32)
    # The top mantissa bit turns zero into the subnormal 2^-127, and infinity into NaN.
    mantissa = tl.where((exponents == 0) | (exponents == 255), 0x400000, 0)
    return ((exponents << 23) | mantissa).to(tl.float32, bitcast=True)


@triton.jit
def quantize_groups(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Codes for float32 [tokens, groups, channels], and each group's e8m0 scale.

    The scale is 2 ** ceil(log2(max(absmax / 448, 1e-4))). A group with an infinity or NaN becomes all NaN.
    """
    # Magnitudes order as their bits do, and a NaN then wins the maximum.
    absmax = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=2)
    finite = absmax < 0x7F800000
    # 448 is 1.75 * 2^8: the addition carries into the exponent just when the mantissa exceeds 1.75.
    exponents = tl.maximum(((tl.where(finite, absmax, 0) + 0x1FFFFF) >> 23) - 8, 127 - 13)
    codes = narrow_to_e4m3(groups * widen_e8m0(254 - exponents)[:, :, None])
    return tl.where(finite[:, :, None], codes, 0x7F).to(tl.uint8), tl.where(finite, exponents, 255)
