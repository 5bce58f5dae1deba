"""Widening a step's FP8 or FP4 keys to bfloat16; or to float16, which is quicker, if they have no scales.

A thread's 16 channels of a piece share one scale in every format.
"""

from collections.abc import Callable
from itertools import product

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor

from ...cache.fp8 import widen_e4m3, widen_e8m0
from .layouts import KEYS, LANES, PIECES, WARPS, words_layout


def _spread(pair: int, shift: int) -> str:
    """Two e4m3 codes of `word`, each at the foot of a 16-bit float's exponent, between copies of its sign."""
    return f"prmt.b32 keys, word, 0, {0x9180 + 0x2222 * pair}; shl.b32 keys, keys, {shift};"


def _times(factor: int | str, kind: str = "bf16x2") -> str:
    """sm_80 has no plain product of bfloat16."""
    return f"mov.b32 x, {factor}; fma.rn.{kind} keys, keys, x, minus_zero;"


def _e4m3(pair: int, shift: int, fields: int) -> str:
    """As spread, a code reads a power of two too small, subnormals included. Only NaN's carries into its top bit."""
    nans = f"and.b32 x, word, 0x7F7F7F7F; add.u32 x, x, 0x01010101; prmt.b32 x, x, 0, {0x9988 + 0x2222 * pair};"
    return f"{_spread(pair, shift)} {nans} lop3.b32 keys, keys, {fields}, x, 0xEA;"


def _converted(pair: int) -> str:
    return f"mov.b32 {{half0, half1}}, word; cvt.rn.f16x2.e4m3x2 keys, half{pair};"


def _to_float16(pair: int) -> str:
    return _e4m3(pair, 7, 0xBF80BF80) + _times(0x5C005C00, "f16x2")


def _with_any_scale(pair: int) -> str:
    scaled = "shl.b32 x, keys, 16; and.b32 y, keys, 0xFFFF0000; mul.f32 x, x, scale; mul.f32 y, y, scale;"
    return _e4m3(pair, 4, 0x87F087F0) + _times(0x7B807B80) + scaled + "cvt.rn.bf16x2.f32 keys, y, x;"


def _with_usual_scale(pair: int) -> str:
    return _spread(pair, 4) + "and.b32 keys, keys, 0x87F087F0;" + _times("factor")


def _e2m1(pair: int) -> str:
    spread = f"shl.b32 x, word, 4; prmt.b32 keys, x, word, {0xC480 + 0x1111 * pair}; shl.b32 keys, keys, 2;"
    scaled = "prmt.b32 factor, scale, 0, 0x3232;" + _times("factor")
    return spread + "and.b32 keys, keys, 0x81C081C0;" + _times(0x7E807E80) + scaled


def _widening(bits: int, count: int, to_float16: bool, converts: bool) -> str:
    """Of a thread's `count` words. The results come first, then each word and the scale once for every code."""
    pairs = 16 // bits
    words = [f"${pairs * (count + 2 * i)}" for i in range(count)]

    def each(widened: Callable[[int], str]) -> str:
        places = [(word, pair) for word in words for pair in range(pairs)]
        return "\n".join(f"mov.b32 word, {w}; {widened(p)} mov.b32 ${i}, keys;" for i, (w, p) in enumerate(places))

    if bits == 16:
        body = each(lambda _: "mov.b32 keys, word;")
    elif bits == 4:
        body = each(_e2m1)
    elif to_float16:
        body = each(_converted if converts else _to_float16)
    else:
        # It takes half the instructions if a warp has no NaN, and bfloat16 holds its scales times 2**120.
        nans = "".join(f"add.u32 x, {word}, 0x01010101; lop3.b32 y, x, {word}, y, 0xBE;" for word in words)
        body = (
            f"mov.b32 y, 0; {nans} and.b32 y, y, 0x80808080; mul.f32 factor, scale, 0f7B800000;"
            "lop3.b32 y, factor, 0xFFFF, y, 0xEA; abs.f32 x, scale; setp.lt.f32 usual, x, 256.0;"
            "setp.eq.and.u32 usual, y, 0, usual; vote.sync.all.pred usual, usual, -1; @!usual bra.uni ANY;"
            f"prmt.b32 factor, factor, 0, 0x3232; {each(_with_usual_scale)} bra.uni DONE;"
            f"ANY: {each(_with_any_scale)} DONE:"
        )
    return (
        "{ .reg .b32 word, scale, factor, minus_zero, keys, x, y; .reg .b16 half<2>; .reg .pred usual;"
        f"mov.b32 minus_zero, 0x80008000; mov.b32 scale, ${3 * pairs * count}; {body} }}"
    )


# A constexpr, so that the text counts in the key of Triton's cache.
_WIDENINGS = constexpr({kind: _widening(*kind) for kind in product((4, 8, 16), (2, 4), (False, True), (False, True))})


@gluon.constexpr_function
def _widening_of(bits: int, count: int, to_float16: bool, converts: bool) -> str:
    return _WIDENINGS.value[bits, count, to_float16, converts]


@gluon.constexpr_function
def _constraints(codes: int) -> str:
    return ",".join(["=&r"] * (codes // 2) + ["r"] * (2 * codes))


@gluon.constexpr_function
def _codes_layout(words: int, bits: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, words // 8, 32 // bits], [4, 8, 1, 1], [WARPS, 1, 1, 1], [3, 2, 1, 0])


@gluon.jit
def _widened(words: tensor, scales: tensor, BITS: constexpr, DTYPE: constexpr, CONVERTS: constexpr) -> tensor:
    """[keys, channels] from [keys, words], and each thread's float32 scale."""
    WORDS: constexpr = words.shape[1]
    CODES: constexpr = 32 // BITS
    BY_WORD: constexpr = gl.SliceLayout(3, _codes_layout(WORDS, BITS))
    words = gl.convert_layout(words.reshape([KEYS, 8, WORDS // 8]), BY_WORD, assert_trivial=True)[:, :, :, None]
    scales = gl.convert_layout(scales.to(gl.int32, bitcast=True), gl.SliceLayout(2, BY_WORD), assert_trivial=True)
    operands = (words.broadcast_to([KEYS, 8, WORDS // 8, CODES]), scales[:, :, None][:, :, :, None])
    PTX: constexpr = _widening_of(BITS, WORDS // 8, DTYPE == gl.float16, CONVERTS)
    keys = gl.inline_asm_elementwise(
        PTX, _constraints(WORDS // 8 * CODES), operands, DTYPE.value, False, WORDS // 8 * CODES
    )
    return keys.reshape([KEYS, WORDS * CODES])


@gluon.jit
def _scales(words: tensor, FIRST: constexpr, CHANNELS: constexpr, FORMAT: constexpr) -> tensor:
    """Each thread's, where a key's lanes share so many channels from FIRST on. They hold one of its `words` each."""
    if FORMAT.scale_bytes == 0:
        scales = gl.full([KEYS, 8], 1.0, gl.float32, LANES)
    else:
        lane = gl.arange(0, 8, gl.SliceLayout(0, LANES))[None, :].broadcast_to([KEYS, 8])
        place = (FIRST + lane * (CHANNELS // 8)) // FORMAT.group
        if FORMAT.scales_transposed:
            place = place % 4 * 8 + place // 4
        if FORMAT.scale_type == "float32":
            scales = gl.gather(words, place, 1).to(gl.float32, bitcast=True)
        else:
            codes = gl.gather(words, place // 4, 1) >> place % 4 * 8 & 0xFF
            scales = widen_e8m0(codes) if FORMAT.scale_type == "e8m0" else widen_e4m3(codes, False)
    return scales


@gluon.constexpr_function
def _codes_in(piece: int, codes: int) -> int:
    return min(codes - 128 * piece, 128)


@gluon.jit
def _load(words: shared_memory_descriptor) -> tensor:
    return words.load(words_layout(words.shape[1]))


@gluon.jit
def _in_halves(keys: tensor) -> tensor:
    return keys.reshape([KEYS, 2, keys.shape[1] // 2]).permute((1, 0, 2))


@gluon.jit
def widen(parts: gl.tuple, pieces: gl.tuple, FORMAT: constexpr, CONVERTS: constexpr) -> None:
    """From a stage of the ring. CONVERTS says whether the card has an instruction that widens e4m3."""
    DTYPE: constexpr = pieces[0].dtype
    BITS: constexpr = FORMAT.code_bits
    scale_words = parts[1].load(LANES) if FORMAT.scale_bytes > 0 else 0
    # All loads come first, since none would be moved above a branch.
    codes, scales = (), ()
    for i in gl.static_range(PIECES):
        codes += (_load(parts[0].slice(4 * BITS * i, _codes_in(i, FORMAT.codes) * BITS // 32, dim=1)),)
        scales += (_scales(scale_words, 128 * i, _codes_in(i, FORMAT.codes), FORMAT),)
    if FORMAT.rope_bits > 0:
        rope = _widened(_load(parts[2]), gl.full([KEYS, 8], 1.0, gl.float32, LANES), FORMAT.rope_bits, DTYPE, CONVERTS)
    for i in gl.static_range(PIECES):
        keys = _widened(codes[i], scales[i], BITS, DTYPE, CONVERTS)
        if keys.shape[1] == 128:
            pieces[i].store(_in_halves(keys))
        else:  # RoPE's channels end the value
            rope = gl.convert_layout(rope, keys.type.layout, assert_trivial=True)
            pieces[i].store(gl.join(keys, rope).permute((2, 0, 1)))
    if len(pieces) > PIECES:
        pieces[PIECES].store(_in_halves(rope))
