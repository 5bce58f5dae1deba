# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""e2m1 conversions on raw bytes. A code's top bit is its sign, and the rest index 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""

import triton
import triton.language as tl

from .fp8 import narrow_to_e4m3, widen_e4m3


@triton.jit
def widen_e2m1(packed: tl.tensor) -> tl.tensor:
    """uint8 [tokens, n] to float32 [tokens, 2 * n], exactly."""
    # After `interleave`, Triton gives warp-level products runs of 32 terms, and counts those of a shorter one twice.
    codes = tl.reshape(packed.to(tl.int32)[:, :, None] >> 4 * tl.arange(0, 2), (packed.shape[0], 2 * packed.shape[1]))
    # With its fields moved to float16's places, a code reads 2^14 too small, the subnormal included.
    half = ((codes & 7) << 9) | ((codes & 8) << 12)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def quantize_to_e2m1(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Packed codes [tokens, bytes] for float32 [tokens, groups, channels], and each group's e4m3 scale.

    The scale is absmax / 6, clamped to e4m3's range. A group with an infinity or NaN gets a NaN scale and zero codes.
    """
    bits = groups.to(tl.int32, bitcast=True)
    absmax = tl.max(bits & 0x7FFFFFFF, axis=2)
    finite = absmax < 0x7F800000
    sixth = tl.math.div_rn(tl.where(finite, absmax, 0).to(tl.float32, bitcast=True), 6.0)
    scale_codes = narrow_to_e4m3(tl.minimum(tl.maximum(sixth, 0.001953125), 448.0))
    size, scale = tl.abs(groups), widen_e4m3(scale_codes, False)[:, :, None]
    # Count the midpoints that a value has passed, whose products with the scale are exact. A tie goes to the even code.
    codes = (size > 0.25 * scale).to(tl.int32) + (size >= 0.75 * scale) + (size > 1.25 * scale) + (size >= 1.75 * scale)
    codes = codes + (size > 2.5 * scale) + (size >= 3.5 * scale) + (size > 5.0 * scale)
    codes = tl.where(finite[:, :, None], codes | ((bits >> 28) & 8), 0)
    even, odd = tl.split(tl.reshape(codes, (groups.shape[0], groups.shape[1] * groups.shape[2] // 2, 2)))
    return (even | (odd << 4)).to(tl.uint8), tl.where(finite, scale_codes, 0x7F).to(tl.uint8)
