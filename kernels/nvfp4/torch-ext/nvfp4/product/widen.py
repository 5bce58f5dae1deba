# mypy: disable-error-code="assignment"
"""From codes and scales to pairs of 16-bit values, in 32-bit registers and exactly.

A sum does not care about the order of its terms, so weights may be multiplied in any of three.

| Order | Each of the four threads that share a row takes | Instructions for 8 codes |
|---|---|---|
| Plain | Bytes t and t + 4 of every block, as the tensor cores expect | 20, and every block's scale |
| Arranged | Whole words, in which codes i and i + 4 make a pair. x must be moved to match | 15 or 17 |
| In order | Whole words, in which each byte makes a pair. x can be read the same way | 17 or 18 |

A code's three low bits go to the bottom of the exponent and the top of the mantissa, where 0.5 is a subnormal. Each
value is then too small by a power of two, 2^14 or 2^126.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

SPAN = constexpr(256)
STEP = constexpr(64)
STEPS_IN_A_SPAN = constexpr(4)
BLOCKS_IN_A_SPAN = constexpr(16)

# The scales make up all but this. The products are still exact.
MISSING_FACTOR = constexpr(2.0**7)

# In float16 a code shares a byte with its sign, so four move at once. 0xE4 takes the first operand under the mask.
_EVEN_BYTES = constexpr("shl.b32 bits, $4, 4; shl.b32 even, $4, 1; lop3.b32 even, bits, even, 0x80808080, 0xE4;")
_ODD_BYTES = constexpr("shr.u32 odd, $4, 3; lop3.b32 odd, $4, odd, 0x80808080, 0xE4;")


@gluon.constexpr_function
def _scales_ptx(dtype: gl.dtype) -> str:
    """$0 and $1 become the four bytes of $2, times the largest power of two that leaves 448 finite."""
    if dtype == gl.float16:
        enlarge = "mov.b32 first, 0x58005800; mul.rn.f16x2 {0}, pair, first;"
    else:
        enlarge = """mov.b32 {{half0, half1}}, pair;
            cvt.f32.f16 first, half0; mul.f32 first, first, 0f7B000000;
            cvt.f32.f16 second, half1; mul.f32 second, second, 0f7B000000;
            cvt.rn.bf16x2.f32 {0}, second, first;"""
    return f"""{{
        .reg .b16 low, high, half<2>;
        .reg .b32 pair, first, second;
        mov.b32 {{low, high}}, $2;
        cvt.rn.f16x2.e4m3x2 pair, low; {enlarge.format("$0")}
        cvt.rn.f16x2.e4m3x2 pair, high; {enlarge.format("$1")}
    }}"""


@gluon.constexpr_function
def _product_ptx(dtype: gl.dtype, result: str, left: str, right: str) -> str:
    """Before sm_90, bfloat16 has no plain multiplication."""
    if dtype == gl.float16:
        return f"mul.rn.f16x2 {result}, {left}, {right};"
    return f"{{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 {result}, {left}, {right}, zero; }}"


@gluon.constexpr_function
def _scale_bits_ptx(dtype: gl.dtype, low: str, high: str, selector: str, kept: str) -> str:
    """As `_scales_ptx` with no conversion of FP8, for two bytes that the selector extends by their signs, under a mask.

    NaN then reads as 480, which alone overflows when it is multiplied by a little more.
    """
    if dtype == gl.float16:
        kind, shift, mask, factor, more, restore = "f16x2", 7, 0xBF80, 0x7800, 0x7860, ""
    else:
        kind, shift, mask, factor, more = "bf16x2", 4, 0x87F0, 0x7B00, 0x7B0C
        restore = f"mov.b32 factor, 0x7B807B80; {_product_ptx(dtype, 'pair', 'pair', 'factor')}"
    return f"""{{
        .reg .b32 pair, factor, over;
        prmt.b32 pair, {low}, {high}, {selector}; shl.b32 pair, pair, {shift};
        lop3.b32 pair, pair, {mask * 0x10001}, {kept}, 0x80; {restore}
        mov.b32 factor, {more * 0x10001}; {_product_ptx(dtype, "over", "pair", "factor")}
        mov.b32 factor, {factor * 0x10001}; {_product_ptx(dtype, "pair", "pair", "factor")}
        mov.b32 factor, 0; fma.rn.{kind} $0, over, factor, pair;
    }}"""


@gluon.constexpr_function
def _scaling(dtype: gl.dtype, half: int | None, scales: str, bodies: list[str]) -> str:
    """Each body leaves a pair in `bits`, which becomes the next result, times one half of `scales` or all of it."""
    mask = 0x8E008E00 if dtype == gl.float16 else 0x81C081C0
    lines = [
        f"{body} and.b32 bits, bits, {mask}; {_product_ptx(dtype, f'${i}', 'bits', 'scale')}"
        for i, body in enumerate(bodies)
    ]
    if half is None:
        start = f"mov.b32 scale, {{{scales}, {scales}}};"
    else:
        start = f"mov.b32 {{half0, half1}}, {scales}; mov.b32 scale, {{half{half}, half{half}}};"
    return "\n".join(["{ .reg .b16 half<2>; .reg .b32 bits, scale, even, odd;", start, *lines, "}"])


@gluon.constexpr_function
def _word_ptx(dtype: gl.dtype, half: int | None) -> str:
    if dtype == gl.float16:
        bodies = [
            f"{_EVEN_BYTES.value} shl.b32 bits, even, 8;",
            f"{_ODD_BYTES.value} shl.b32 bits, odd, 8;",
            "mov.b32 bits, even;",
            "mov.b32 bits, odd;",
        ]
    else:
        # One multiplication copies a nibble to both of its places.
        bodies = [
            "and.b32 bits, $4, 0x000F000F; mul.lo.u32 bits, bits, 0x1040;",
            "and.b32 bits, $4, 0x00F000F0; mul.lo.u32 bits, bits, 0x104;",
            "shr.u32 odd, $4, 8; and.b32 bits, odd, 0x000F000F; mul.lo.u32 bits, bits, 0x1040;",
            "and.b32 bits, odd, 0x00F000F0; mul.lo.u32 bits, bits, 0x104;",
        ]
    return _scaling(dtype, half, "$5", bodies)


@gluon.constexpr_function
def _in_order_ptx(dtype: gl.dtype) -> str:
    if dtype == gl.float16:
        start = _EVEN_BYTES.value + _ODD_BYTES.value
        bodies = [f"prmt.b32 bits, even, odd, {0x4000 + 0x1010 * i};" for i in range(4)]
    else:
        # From bits 0 and 12, one multiplication copies both nibbles to their places, and carries both signs up.
        start = "and.b32 even, $4, 0x0F0F0F0F; and.b32 odd, $4, 0xF0F0F0F0;"
        place = "mad.lo.u32 bits, bits, 0x440, 0x7E006000;"
        bodies = [f"prmt.b32 bits, even, odd, {0x8840 + 0x11 * i}; {place}" for i in range(4)]
    return _scaling(dtype, None, "$5", [start + bodies[0], *bodies[1:]])


@gluon.constexpr_function
def _bytes_ptx(dtype: gl.dtype, half: int) -> str:
    """`dp2a` moves a byte's nibbles to the bottoms of a register's halves, and an addition carries each sign up."""
    place = "mad.lo.u32 bits, bits, " + ("0x200, 0x70007000;" if dtype == gl.float16 else "0x40, 0x7E007E00;")
    gather = "prmt.b32 even, $2, $3, $4; and.b32 even, even, 0xF00FF00F;"
    bodies = [
        f"{gather} dp2a.lo.u32.u32 bits, 0x10000001, even, 0; {place}",
        f"dp2a.hi.u32.u32 bits, 0x10000001, even, 0; {place}",
    ]
    return _scaling(dtype, half, "$5", bodies)


@gluon.jit
def widen_scales(words: tensor, blocks: tensor, DTYPE: constexpr) -> gl.tuple:
    """A word's two pairs of scales. From byte `blocks` on they are padding, and become 0."""
    padding = gl.inline_asm_elementwise("shl.b32 $0, -1, $1;", "=r,r", [gl.maximum(blocks, 0) * 8], gl.int32, True, 1)
    return gl.inline_asm_elementwise(_scales_ptx(DTYPE), "=&r,=&r,r", [words & ~padding], (gl.int32,) * 2, True, 1)


@gluon.jit
def widen_two_scales(words: tensor, first: tensor, blocks: tensor, DTYPE: constexpr) -> tensor:
    """A pair, from each word's byte `first` and the next, on any card. Only `blocks` of them are not padding."""
    operands = words, first * 0x1111 + 0x9180, gl.where(blocks > 1, -1, gl.where(blocks > 0, 0xFFFF, 0))
    PTX: constexpr = _scale_bits_ptx(DTYPE, "$1", "0", "$2", "$3")
    return gl.inline_asm_elementwise(PTX, "=r,r,r,r", operands, gl.int32, True, 1)


@gluon.jit
def widen_scale(words: tensor, byte: tensor, is_real: tensor, DTYPE: constexpr) -> tensor:
    """One byte of each word, on any card, or 0 for padding. A thread's words must all share `byte` and `is_real`."""
    operands = words, byte * 0x1111 + 0xC480, gl.where(is_real, -1, 0)
    PTX: constexpr = _scale_bits_ptx(DTYPE, "$1", "$2", "$3", "$5")
    return gl.inline_asm_elementwise(PTX, "=r,r,r,r,r,r,r", operands, gl.int16, True, 2).to(DTYPE, bitcast=True)


@gluon.jit
def widen_values(word: tensor, scale: tensor, IS_ARRANGED: constexpr) -> tensor:
    """A word's values, as two more axes: [pair, half]."""
    PTX: constexpr = _word_ptx(scale.dtype, None) if IS_ARRANGED else _in_order_ptx(scale.dtype)
    operands = word, scale.to(gl.int16, bitcast=True)
    pairs = gl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r,h", operands, (gl.int32,) * 4, True, 1)
    pairs = gl.join(gl.join(pairs[0], pairs[2]), gl.join(pairs[1], pairs[3]))
    return unpaired(pairs.reshape(word.shape + [4]), scale.dtype)


@gluon.jit
def widen_word(word: tensor, scales: tensor, HALF: constexpr, DTYPE: constexpr) -> gl.tuple:
    """Four pairs, of which pair i has codes i and i + 4, times one half of `scales`."""
    PTX: constexpr = _word_ptx(DTYPE, HALF)
    return gl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r,r", [word, scales], (gl.int32,) * 4, True, 1)


@gluon.jit
def widen_bytes(low: tensor, high: tensor, byte: tensor, scales: tensor, HALF: constexpr, DTYPE: constexpr) -> gl.tuple:
    """Two pairs, from one byte of each of a block's words, times one half of `scales`."""
    operands = low, high, byte * 0x1111 + 0x4400, scales
    return gl.inline_asm_elementwise(_bytes_ptx(DTYPE, HALF), "=&r,=&r,r,r,r,r", operands, (gl.int32,) * 2, True, 1)


@gluon.jit
def unpaired(pairs: tensor, DTYPE: constexpr) -> tensor:
    """With one more axis, for each pair's two values."""
    halves = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16,) * 2, True, 1)
    return gl.join(halves[0], halves[1]).to(DTYPE, bitcast=True)


@gluon.jit
def unstack(x: tensor) -> gl.tuple:
    """A tensor for each index along the last axis, which must lie within a thread."""
    if x.shape[-1] == 2:
        return x.split()
    else:
        even, odd = x.reshape(x.shape[:-1] + [x.shape[-1] // 2, 2]).split()
        evens, odds, parts = unstack(even), unstack(odd), ()
        for i in gl.static_range(len(evens)):
            parts += (evens[i], odds[i])
        return parts
