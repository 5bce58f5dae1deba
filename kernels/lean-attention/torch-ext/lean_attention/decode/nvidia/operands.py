"""Loading keys, values and queries straight into the tensor cores' register layouts.

Each warp has tokens of its own, along axis 0, and computes the transposed products: scores as keys
times queries, and outputs as values times weights. Heads are then the narrow side, of 8 or 16.

A lane loads 16 contiguous bytes where the instruction wants pairs of channels. Rather than move them,
channels are renumbered: alike for keys and queries, and for values until `in_channel_order`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..fp8 import by_bits, by_instruction


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _bases(axis: int, start: int, stop: int) -> list:
    return [[(1 << i) * (axis == a) for a in range(3)] for i in range(start.bit_length() - 1, stop.bit_length() - 1)]


@gluon.constexpr_function
def key_layout(warps: int, run: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, run], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def value_layout(warps: int, tokens: int, dim: int, run: int) -> gl.DistributedLinearLayout:
    registers = _bases(2, 1, run) + _bases(2, 8 * run, dim) + _bases(1, 1, 2) + _bases(1, 8, tokens)
    lanes = _bases(1, 2, 8) + _bases(2, run, 8 * run)
    return gl.DistributedLinearLayout(registers, lanes, _bases(0, 1, warps), [], [warps, tokens, dim])


@gluon.jit
def count_along(AXIS: constexpr, SIZE: constexpr, LAYOUT: constexpr) -> tensor:
    """0 to SIZE along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit
def spread_slots(slots: tensor, LAYOUT: constexpr) -> tensor:
    """`slots` is [warps, tokens] with a token to a lane, from which shuffles hand each lane its rows."""
    ROWS: constexpr = gl.SliceLayout(2, LAYOUT)
    token = gl.arange(0, slots.shape[1], gl.SliceLayout(0, ROWS))[None, :] + gl.zeros(slots.shape, gl.int32, ROWS)
    return gl.gather(slots, token, 1)[:, :, None]


@gluon.jit
def _interleave(low: tensor, high: tensor) -> tensor:
    return gl.join(low, high).reshape([low.shape[0], low.shape[1], 2 * low.shape[2]])


@gluon.jit
def unpack(words: tensor, DTYPE: constexpr, KV_FORMAT: constexpr, CONVERTS: constexpr = True) -> tensor:
    """The 16-bit values that words hold or, for FP8, stand for in float16.

    Unless the GPU CONVERTS it, e4m3 comes out 256 times too small, which the caller mends once for a whole sum.
    """
    if KV_FORMAT != "":
        PTX: constexpr = by_instruction(KV_FORMAT) if CONVERTS else by_bits(KV_FORMAT)
        low, high = gl.inline_asm_elementwise(PTX, "=r,=r,r", [words], (gl.int32, gl.int32), True, 1)
        words = _interleave(low, high)
    low, high = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), True, 1)
    return _interleave(low, high).to(DTYPE, bitcast=True)


@gluon.jit
def float16_factors(exponent: tensor) -> gl.tuple:
    """FP8 widens to float16 in the fewest instructions, so bfloat16 queries join it there, scaled by a power of two.

    Given the exponent's field of a head's largest value, returns the factor that lands it near 2**14, and the one back.
    Values down to 2**-31 of it stay exact, which is far below what a float32 sum can see.
    """
    exponent = gl.maximum(exponent, 15)
    there, back = (127 + 14 + 127 - exponent) << 23, (exponent - 14) << 23
    return there.to(gl.float32, bitcast=True), back.to(gl.float32, bitcast=True)


@gluon.jit
def scale_to_float16(words: tensor, factor: tensor) -> tensor:
    """Pairs of bfloat16 times a power of two, which is exact in their own type."""
    PTX: constexpr = (
        "{ .reg .b32 both, low, high; prmt.b32 both, $2, $2, 0x3232; mov.b32 low, 0x80008000;"
        "fma.rn.bf16x2 both, $1, both, low;"  # only from sm_90 on is there a plain product
        "shl.b32 low, both, 16; and.b32 high, both, 0xFFFF0000; cvt.rn.f16x2.f32 $0, high, low; }"
    )
    return gl.inline_asm_elementwise(PTX, "=r,r,r", [words, factor.to(gl.int32, bitcast=True)], gl.int32, True, 1)


@gluon.jit
def to_float16(words: tensor) -> gl.tuple:
    """From bfloat16, with each head's factor back."""
    factor, back = float16_factors(gl.max(gl.maximum(words >> 7 & 0xFF, words >> 23 & 0xFF), 2, keep_dims=True))
    return scale_to_float16(words, factor), back


@gluon.jit
def _paired(x: tensor, RUN: constexpr) -> tensor:
    WARPS: constexpr = x.shape[0]
    ROWS: constexpr = x.shape[1]
    DIM: constexpr = x.shape[2]
    return x.reshape([WARPS, ROWS, DIM // (4 * RUN), 4, RUN // 2, 2]).permute((0, 1, 2, 4, 3, 5)).reshape(x.shape)


@gluon.jit
def _operand(x: tensor, SIDE: constexpr) -> tensor:
    return gl.convert_layout(x, gl.DotOperandLayout(SIDE, product_layout(x.shape[0]), 2), assert_trivial=True)


@gluon.jit
def key_operand(k: tensor, RUN: constexpr) -> tensor:
    return _operand(_paired(k, RUN), 0)


@gluon.jit
def query_operand(q: tensor, RUN: constexpr) -> tensor:
    return _operand(_paired(q, RUN).permute((0, 2, 1)), 1)


@gluon.jit
def value_operand(v: tensor, RUN: constexpr) -> tensor:
    WARPS: constexpr = v.shape[0]
    TOKENS: constexpr = v.shape[1]
    DIM: constexpr = v.shape[2]
    v = v.reshape([WARPS, TOKENS, DIM // (8 * RUN), 8, RUN]).permute((0, 2, 4, 3, 1))
    return _operand(v.reshape([WARPS, DIM, TOKENS]), 0)


@gluon.jit
def weight_operand(weights: tensor) -> tensor:
    """Scores have heads across a quad of lanes, and the operand wants tokens: transpose each 8 by 8."""
    WARPS: constexpr = weights.shape[0]
    TOKENS: constexpr = weights.shape[1]
    HEADS: constexpr = weights.shape[2]
    PTX: constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    moved = gl.inline_asm_elementwise(PTX, "=r,r", [weights], weights.dtype, False, 2)
    return _operand(
        moved.reshape([WARPS, TOKENS // 8, 8, HEADS // 8, 8]).permute((0, 1, 4, 3, 2)).reshape(weights.shape), 1
    )


@gluon.jit
def in_channel_order(out: tensor, RUN: constexpr) -> tensor:
    """[warps, renumbered channels, heads] to [warps, heads, channels]."""
    WARPS: constexpr = out.shape[0]
    DIM: constexpr = out.shape[1]
    HEADS: constexpr = out.shape[2]
    return out.reshape([WARPS, DIM // (8 * RUN), RUN, 8, HEADS]).permute((0, 4, 1, 3, 2)).reshape([WARPS, HEADS, DIM])
