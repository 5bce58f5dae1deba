"""From packed weights in shared memory to the left side of a product, in registers.

A sum does not care about the order of its terms, so the weights are multiplied in the order that is cheapest to
decode, and `arrange_span` puts the activations in the same one. In a span of 256 columns, each of the four
threads that share a row reads 64 adjacent codes and one word of scales. Step s then takes every thread's block s.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor

SPAN = constexpr(256)
STEP = constexpr(64)
STEPS_IN_A_SPAN = constexpr(4)

# [row, halfword of four codes]
_CODES = constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]], [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [],
        [64, 64],
    )
)  # fmt: skip
# [row, thread, halfword]. A register holds two halfwords.
_BLOCK = constexpr(
    gl.DistributedLinearLayout(
        [[0, 0, 1], [0, 0, 2], [8, 0, 0]], [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        [[16, 0, 0], [32, 0, 0]], [], [64, 4, 4],
    )
)  # fmt: skip
# [thread, word], where row r of a 128x4 tile is word r % 32 * 4 + r // 32.
_SCALES = constexpr(
    gl.DistributedLinearLayout(
        [[0, 32], [0, 2]], [[1, 0], [2, 0], [0, 4], [0, 8], [0, 16]], [[0, 64], [0, 1]], [], [4, 128]
    )
)

_WIDEN_SCALES = constexpr("""{
    .reg .b16 low, high;
    .reg .b32 pair;
    mov.b32 {low, high}, $4;
    cvt.rn.f16x2.e4m3x2 pair, low;  mov.b32 {$0, $1}, pair;
    cvt.rn.f16x2.e4m3x2 pair, high; mov.b32 {$2, $3}, pair;
}""")

# $0 to $3 become nibbles 0 to 3 of both halfwords of $4, times $5. A code's three low bits go to the bottom of the
# exponent and the top of the mantissa, where 0.5 is a subnormal: each value is then too small by a power of two.
# In float16 they share a byte with the sign, so four codes move at once. 0xE4 takes the first operand under the mask.
_TO_FLOAT16 = constexpr("""{
    .reg .b32 signs, magnitudes, even, odd, bits;
    shl.b32 signs, $4, 4;
    shl.b32 magnitudes, $4, 1;
    lop3.b32 even, signs, magnitudes, 0x80808080, 0xE4;
    shr.u32 magnitudes, $4, 3;
    lop3.b32 odd, $4, magnitudes, 0x80808080, 0xE4;
    shl.b32 bits, even, 8; and.b32 bits, bits, 0x8E008E00; mul.rn.f16x2 $0, bits, $5;
    shl.b32 bits, odd, 8;  and.b32 bits, bits, 0x8E008E00; mul.rn.f16x2 $1, bits, $5;
    and.b32 bits, even, 0x8E008E00; mul.rn.f16x2 $2, bits, $5;
    and.b32 bits, odd, 0x8E008E00;  mul.rn.f16x2 $3, bits, $5;
}""")
# In bfloat16, one multiplication copies a nibble to both of its places.
_TO_BFLOAT16 = constexpr("""{
    .reg .b32 upper, bits;
    shr.u32 upper, $4, 8;
    and.b32 bits, $4, 0x000F000F; mul.lo.u32 bits, bits, 0x1040;
    and.b32 bits, bits, 0x81C081C0; mul.rn.bf16x2 $0, bits, $5;
    and.b32 bits, $4, 0x00F000F0; mul.lo.u32 bits, bits, 0x104;
    and.b32 bits, bits, 0x81C081C0; mul.rn.bf16x2 $1, bits, $5;
    and.b32 bits, upper, 0x000F000F; mul.lo.u32 bits, bits, 0x1040;
    and.b32 bits, bits, 0x81C081C0; mul.rn.bf16x2 $2, bits, $5;
    and.b32 bits, upper, 0x00F000F0; mul.lo.u32 bits, bits, 0x104;
    and.b32 bits, bits, 0x81C081C0; mul.rn.bf16x2 $3, bits, $5;
}""")


@gluon.constexpr_function
def _scale_factor(dtype: gl.dtype) -> float:
    """The largest power of two that leaves the scale 448 finite."""
    return 2.0**7 if dtype == gl.float16 else 2.0**119


# Codes read 2^14 or 2^126 too small, and their scales make up all but this. The products are still exact.
MISSING_FACTOR = constexpr(2.0**7)


@gluon.jit
def load_blocks(codes: shared_memory_descriptor, HALF: constexpr) -> gl.tuple:
    """The four steps' codes, for one half of a tile's 128 rows."""
    halfwords = codes.slice(64 * HALF, 64).load(_CODES)
    even, odd = halfwords.reshape(64, 4, 2, 2, 4).permute(0, 1, 4, 2, 3).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@gluon.jit
def load_scales(scales: shared_memory_descriptor, HALF: constexpr) -> gl.tuple:
    """The four steps' scales, likewise. The loads of the other half are never made."""
    words = scales.load(_SCALES).reshape(4, 32, 2, 2).permute(3, 1, 0, 2).reshape(64, 4, 2).split()[HALF]
    return widen_scales(gl.convert_layout(words, gl.SliceLayout(2, _BLOCK), assert_trivial=True))


@gluon.jit
def widen_scales(words: tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(_WIDEN_SCALES, "=h,=h,=h,=h,r", [words], (gl.float16,) * 4, True, 1)


@gluon.jit
def widen_nibbles(halfwords: tensor, scale: tensor, DTYPE: constexpr) -> tensor:
    """[..., halfword] codes and their block's [..., 1] scale, as [..., halfword, 2, 2] values."""
    if DTYPE == gl.float16:
        scale = scale * _scale_factor(DTYPE)
    else:
        scale = (scale.to(gl.float32) * _scale_factor(DTYPE)).to(DTYPE)
    PTX: constexpr = _TO_FLOAT16 if DTYPE == gl.float16 else _TO_BFLOAT16
    nibbles = gl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r,r", [halfwords, scale], (scale.dtype,) * 4, True, 2)
    return gl.join(gl.join(nibbles[0], nibbles[2]), gl.join(nibbles[1], nibbles[3]))


@gluon.jit
def widen(block: tensor, scale: tensor, DTYPE: constexpr, PRODUCT: constexpr) -> tensor:
    """One step's [64, 64] weights."""
    values = widen_nibbles(gl.convert_layout(block, _BLOCK, assert_trivial=True), scale[:, :, None], DTYPE)
    # From [row, thread, word, halfword, nibble].
    values = values.reshape(64, 4, 2, 2, 4).permute(0, 2, 4, 1, 3).reshape(64, STEP)
    return gl.convert_layout(values, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
