"""From codes and scales to pairs of 16-bit values, in 32-bit registers and exactly.

A sum does not care about the order of its terms, so weights may be multiplied in either of two.

| Order | Each of the four threads that share a row takes | Instructions for 8 codes |
|---|---|---|
| Plain | Bytes t and t + 4 of every block, as the tensor cores expect | 20, and every block's scale |
| Arranged | 64 adjacent codes of a span, a block for each step. `arrange_span` moves x to match | 15 or 17 |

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
def _scaling(dtype: gl.dtype, half: int, scales: str, bodies: list[str]) -> str:
    """Each body leaves a pair in `bits`, which becomes the next result, times one half of `scales`."""
    kind, mask = ("f16x2", 0x8E008E00) if dtype == gl.float16 else ("bf16x2", 0x81C081C0)
    lines = [f"{body} and.b32 bits, bits, {mask}; mul.rn.{kind} ${i}, bits, scale;" for i, body in enumerate(bodies)]
    start = f"mov.b32 {{half0, half1}}, {scales}; mov.b32 scale, {{half{half}, half{half}}};"
    return "\n".join(["{ .reg .b16 half<2>; .reg .b32 bits, scale, even, odd;", start, *lines, "}"])


@gluon.constexpr_function
def _word_ptx(dtype: gl.dtype, half: int) -> str:
    if dtype == gl.float16:
        # Here a code shares a byte with its sign, so four move at once. 0xE4 takes the first operand under the mask.
        bodies = [
            "shl.b32 bits, $4, 4; shl.b32 even, $4, 1; lop3.b32 even, bits, even, 0x80808080, 0xE4;"
            "shl.b32 bits, even, 8;",
            "shr.u32 odd, $4, 3; lop3.b32 odd, $4, odd, 0x80808080, 0xE4; shl.b32 bits, odd, 8;",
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
