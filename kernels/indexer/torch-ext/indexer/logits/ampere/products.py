"""A warp's product of 16 keys with its heads, which stay in its registers as float16.

Of any key or head, a thread takes the 16 channels from `16 * place` and those from `64 + 16 * place`. A word of them
is its part of one step of the product. That is not the order in which the tensor cores number channels, but it is the
same on both sides.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import address
from ..._runtime.ptx import opaque
from ..persistent.queries import Rows, place_and_head, threads, token_at
from ..persistent.schedule import Work, queries_of
from ..widening import WIDEN_FOUR, WIDEN_FOUR_NUMBERS

_STEPS = constexpr(8)
_TOP_BITS = constexpr(0x80808080 - 2**32)
_LOAD_WORDS = constexpr("ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];")
_MULTIPLY = constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9},"
    " {$10, $11, $12, $13};"
)
_MULTIPLY_CONSTRAINTS = constexpr("=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f")


@gluon.jit
def _widened(word: tensor, PTX: constexpr) -> gl.tuple:
    return gl.inline_asm_elementwise(PTX, "=r,=r,r", (word,), (gl.int32,) * 2, True, 1)


@gluon.jit
def load_heads(rows: Rows, work: Work, group: tensor, FORM: constexpr, TEAM: constexpr) -> gl.tuple:
    """For each 8 columns, two registers for each step. A head that is not there repeats the last, with no weight."""
    request, first_token = queries_of(work, group, FORM, TEAM)
    thread = opaque(threads())
    place, head = place_and_head(thread >> 2 & 7, TEAM)
    token = gl.minimum(token_at(first_token, thread, place, 0, TEAM), work.ranges.tokens - 1)
    heads = ()
    for block in gl.static_range(constexpr(TEAM.columns // 8)):
        source = address(rows.q, (request, token, gl.minimum(head + 2 * block, FORM.heads - 1))) + 16 * (thread & 3)
        for half in gl.static_range(2):
            words = gl.inline_asm_elementwise(
                _LOAD_WORDS, "=r,=r,=r,=r,l", (source + 64 * half,), (gl.int32,) * 4, True, 1
            )
            for word in gl.static_range(4):
                heads += _widened(words[word], WIDEN_FOUR)
    return heads


@gluon.jit
def widen_keys(words: gl.tuple) -> gl.tuple:
    """From the words of a thread's first key and then those of its second, four registers for each step.

    One NaN anywhere in a key spoils all of its products, so its last step gets one for any that the key has.
    """
    steps, carries = (), (words[0] * 0, words[0] * 0)
    for step in gl.static_range(_STEPS):
        a, b = words[step], words[_STEPS + step]
        # Adding 1 changes a byte's top bit only if that byte is a NaN, or the one below it is.
        carries = carries[0] | a ^ a + 0x01010101, carries[1] | b ^ b + 0x01010101
        first, second = _widened(a, WIDEN_FOUR_NUMBERS), _widened(b, WIDEN_FOUR_NUMBERS)
        if step == _STEPS - 1:
            first = first[0], gl.where(carries[0] & _TOP_BITS == 0, first[1], -1)
            second = second[0], gl.where(carries[1] & _TOP_BITS == 0, second[1], -1)
        steps += ((first[0], second[0], first[1], second[1]),)
    return steps


@gluon.jit
def multiply(keys: gl.tuple, heads: gl.tuple) -> gl.tuple:
    BLOCKS: constexpr = len(heads) // (2 * _STEPS)
    dots = ((threads() * 0).to(gl.float32),) * (4 * BLOCKS)
    for step in gl.static_range(_STEPS):
        added = ()
        for block in gl.static_range(BLOCKS):
            right = heads[2 * (_STEPS * block + step)], heads[2 * (_STEPS * block + step) + 1]
            sums = dots[4 * block], dots[4 * block + 1], dots[4 * block + 2], dots[4 * block + 3]
            added += gl.inline_asm_elementwise(
                _MULTIPLY, _MULTIPLY_CONSTRAINTS, keys[step] + right + sums, (gl.float32,) * 4, False, 1
            )
        dots = added
    return dots
