"""The calls that the kernel takes, and its launches."""

import torch

from ...._runtime import Descriptor, Device, Operand, Options, Plan, Strided, cdiv, is_aligned, unaligned, varying
from ....cache.formats import VALUE_DIM
from ...attention import DenseAttention
from ...persistent.pieces import LONGEST_AXIS, most_pieces
from ...persistent.rounds import plan_rounds
from ...persistent.schedule import Pieces
from .kernel import ROPE, VALUES, Queries, Scales, Table, attend_share, swizzled
from .results import Outputs, merge_shares
from .shares import KEYS, LEAST_SHARE, Requests

MOST_ROWS = 32
_PROGRAMS_ON_A_MULTIPROCESSOR = 2


def declines(call: DenseAttention) -> str | None:
    cache, (pages, page_size, kv_heads, head_dim) = call.cache, call.cache.shape
    if head_dim == VALUE_DIM or call.leftpad is not None:
        return "from an FP8 cache, it needs 576 channels and no cache_leftpad"
    if not is_aligned(call.q):
        return "q's address or one of its strides is not a multiple of 16 bytes"
    if pages == 0 or page_size == 0 or page_size % KEYS.value:
        return f"k_cache has {pages} pages of {page_size} tokens, not some with a multiple of {KEYS.value}"
    if not is_aligned(cache) or cache.stride(1) == 0 or (pages > 1 and cache.stride(0) == 0):
        return "k_cache's address or one of its strides is not a positive multiple of 16 bytes"
    if kv_heads > 1 and cache.stride(2) != head_dim:
        return f"k_cache's heads are {cache.stride(2)} bytes apart, not {head_dim}"
    if call.q.shape[0] * (cdiv(call.longest, KEYS.value) + 1) >= 2**30:
        return "block_table has room for 2**36 tokens or more"
    return None


def _halfwords(cache: Operand) -> Operand:
    """[pages, page_size, a token's halfwords]. TMA reads every stride, even of a dimension of one."""
    pages, page_size, kv_heads, head_dim = cache.shape
    page_stride = cache.stride(0) if pages > 1 else page_size * cache.stride(1)
    tokens = cache.as_strided((pages, page_size, kv_heads * head_dim), (page_stride, cache.stride(1), 1))
    return tokens.view(torch.int16)


def _tiles(call: DenseAttention, device: Device) -> tuple[int, int, int]:
    """The rows of a tile, a request's tiles, and how many workers fill the GPU."""
    _, kv_heads, rows, _ = call.q.shape
    tile_rows = 16 if rows <= 16 else 32
    tiles = kv_heads * cdiv(rows, tile_rows)
    return tile_rows, tiles, max(_PROGRAMS_ON_A_MULTIPROCESSOR * device.multiprocessors // tiles, 1)


def build(plan: Plan, call: DenseAttention) -> None:
    batch, lines, (*_, workers) = call.q.shape[0], call.q.shape[1] * call.q.shape[2], _tiles(call, plan.device)
    if not call.is_batch_invariant:
        splits = workers > 1 and call.longest > (LEAST_SHARE.value - 1) * KEYS.value
        merges = call.lse.new_empty(min(batch, workers), 3, dtype=torch.int32) if splits else None
        _launch(plan, call, (merges, *_new_partials(call, 2 * workers * lines)) if merges is not None else None)
    elif (most := most_pieces(cdiv(call.longest, KEYS.value), workers)) == 1:
        _launch(plan, call, None)
    else:
        room, rounds = plan_rounds(plan, call, 1, most, 4 * lines * VALUE_DIM)
        partials = _new_partials(call, room * lines)
        for merges, pieces in rounds:
            _launch(plan, call, (merges, *partials), (pieces,))


def _new_partials(call: DenseAttention, lines: int) -> tuple[Operand, ...]:
    return call.lse.new_empty(lines, VALUE_DIM), call.lse.new_empty(lines)


def _launch(
    plan: Plan, call: DenseAttention, scratch: tuple[Operand, ...] | None, pieces: tuple[Pieces, ...] = ()
) -> None:
    batch, kv_heads, rows, _ = call.q.shape
    lines, splits, (tile_rows, tiles, workers) = kv_heads * rows, scratch is not None, _tiles(call, plan.device)
    merges, sums, logs = scratch or (call.lengths, call.lse, call.lse)
    outputs = Outputs(call.out, call.lse, varying(lines), sums, logs)
    bounds = tuple(round_.bounds for each in pieces for round_ in each.round)
    cache, (descale_q, descale_k) = _halfwords(call.cache), call.descales
    plan.launch(
        attend_share,
        (tiles, workers if splits else min(batch, LONGEST_AXIS)),
        Options(warps=4, overlaps=bool(bounds)),
        queries=Queries(Strided.of_rows(call.q.view(torch.int16)), *varying((rows, call.causal_tokens))),
        values=Descriptor(cache, [1, KEYS.value, VALUES.value], swizzled(VALUES.value, 3)),
        rope=Descriptor(cache, [1, KEYS.value, ROPE.value], swizzled(ROPE.value, 3)),
        table=varying(Table(unaligned(call.table), call.table.stride(0), cache.shape[1] // KEYS.value)),
        requests=varying(Requests(batch, unaligned(call.lengths), call.longest, unaligned(merges), pieces)),
        scales=Scales(call.scale, unaligned(descale_q), unaligned(descale_k)),
        outputs=outputs,
        ROWS=tile_rows,
        SPLITS=splits,
    )
    if splits:
        if pieces:  # this decides the order of the sum, so it must not follow the batch
            parts, merged_lines, channels = 8, 1, VALUE_DIM
        else:
            parts, merged_lines, channels = (64, 1, 128) if workers > 8 * batch else (4, 4, VALUE_DIM)
        plan.launch(
            merge_shares,
            (cdiv(lines, merged_lines), VALUE_DIM // channels, merges.shape[0]),
            Options(warps=4, overlaps=True),
            merges=merges,
            bounds=bounds,
            outputs=outputs,
            IN_PIECES=bool(pieces),
            PARTS=parts,
            LINES=merged_lines,
            CHANNELS=channels,
        )
