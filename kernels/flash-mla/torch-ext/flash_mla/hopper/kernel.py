"""The persistent latent-attention kernel that prefill and both decodes share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from .accumulator import accumulate
from .barriers import initialise
from .loader import load
from .pipeline import allocate, barriers_address
from .ptx import run
from .results import results_of
from .schedule import Place, Schedule, find_place
from .scorer import score
from .sources import Queries, Scope

_SCOPE_NUMBERS = (
    "page_stride", "row_stride", "page_size", "capacity", "batch_stride", "token_stride", "topk", "has_lengths",
)  # fmt: skip


# The arguments are flat because Triton specialises on every integer inside a tuple.
@gluon.jit(
    do_not_specialize=[
        *("q_batch_stride", "q_token_stride", "q_head_stride", "tokens", "heads", "causal_tokens", "group"),
        *_SCOPE_NUMBERS,
        *(f"extra_{name}" for name in _SCOPE_NUMBERS),
        *("has_sink", "queries", "share", "overhead"),
    ],
    do_not_specialize_on_alignment=["indices", "lengths", "extra_indices", "extra_lengths", "sink"],
)
def latent_attention(
    q: tensor, q_batch_stride: tensor, q_token_stride: tensor, q_head_stride: tensor, tokens: tensor, heads: tensor,
    causal_tokens: tensor, group: tensor,
    cache: tensor, page_stride: tensor, row_stride: tensor, page_size: tensor, capacity: tensor,
    indices: tensor, batch_stride: tensor, token_stride: tensor, topk: tensor, lengths: tensor, has_lengths: tensor,
    extra_cache: tensor, extra_page_stride: tensor, extra_row_stride: tensor,
    extra_page_size: tensor, extra_capacity: tensor,
    extra_indices: tensor, extra_batch_stride: tensor, extra_token_stride: tensor, extra_topk: tensor,
    extra_lengths: tensor, extra_has_lengths: tensor,
    scale: tensor, sink: tensor, has_sink: tensor, out: tensor, lse: tensor, max_logits: tensor, partials: tensor,
    queries: tensor, share: tensor, overhead: tensor, merges: tensor,
    VARIANT: constexpr,
) -> None:  # fmt: skip
    main = Scope(
        cache, page_stride, row_stride, page_size, capacity,
        indices, batch_stride, token_stride, topk, lengths, has_lengths,
    )  # fmt: skip
    scopes = (main,)
    if extra_cache is not None:
        extra = Scope(
            extra_cache, extra_page_stride, extra_row_stride, extra_page_size, extra_capacity,
            extra_indices, extra_batch_stride, extra_token_stride, extra_topk, extra_lengths, extra_has_lengths,
        )  # fmt: skip
        scopes = (main, extra)
    if VARIANT.splits:
        # The merge may be scheduled now; it waits for this grid before it reads.
        run("griddepcontrol.launch_dependents;", "=r", ())
        share, place = find_place(Schedule(queries, share, overhead, merges), scopes, tokens, VARIANT)
    else:
        place = Place(gl.program_id(1), gl.to_tensor(0), gl.to_tensor(1))

    pipe = allocate(q.dtype.element_ty, VARIANT)
    initialise(barriers_address(pipe, VARIANT))
    source = Queries(q, q_batch_stride, q_token_stride, q_head_stride, tokens, heads, causal_tokens, group)
    results = results_of(out, lse, max_logits, sink, has_sink, partials, heads)
    # Four warpgroups share 512 registers a thread. The loader is the default partition, which
    # reads arguments from the constant bank and so gets by on the 24 or 32 that are left.
    gl.warp_specialize(
        [
            (load, (pipe, source, scopes, Schedule(queries, share, overhead, merges), place, VARIANT)),
            (score, (pipe, results, scale, VARIANT)),
            (accumulate, (pipe, results, VARIANT)),
        ],
        [4, 8],
        [168 if VARIANT.has_rope else 160, 160],
    )
