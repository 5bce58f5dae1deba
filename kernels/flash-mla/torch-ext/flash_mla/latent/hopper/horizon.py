"""Which of a block's keys each row of dense decode sees.

With `group` rows to a query token, row r sees key k of a block if k * group <= r + bound. The loader
leaves the two numbers in the slot's `holes`, or zeros if every row sees every key.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor, tensor

from .memory import FOUR_WORDS
from .threads import first_key_of, heads_of


@gluon.jit
def write_horizon(holes: shared_memory_descriptor, remaining: tensor, causal_tokens: tensor, group: tensor) -> None:
    """`remaining` counts the request's keys from the block's first."""
    beyond_first = gl.minimum(remaining - causal_tokens, 63)  # the last key that the first token sees
    bound = beyond_first * group + gl.program_id(0) * 64
    words = gl.where(gl.arange(0, 4, FOUR_WORDS) % 2 == 0, group, bound)
    holes.store(gl.where(beyond_first < 63, words, 0))


@gluon.jit
def mask_beyond_horizon(scores: tensor, holes: shared_memory_descriptor, thread: tensor) -> tensor:
    groups, bounds = gl.split(holes.load(FOUR_WORDS).reshape([2, 2]))
    group, step = gl.max(groups, 0), gl.arange(0, 64, gl.SliceLayout(0, scores.type.layout)) & ~6
    visible = (step * group)[None, :] <= (heads_of(thread) + gl.max(bounds, 0) - first_key_of(thread) * group)[:, None]
    return gl.where(visible, scores, float("-inf"))
