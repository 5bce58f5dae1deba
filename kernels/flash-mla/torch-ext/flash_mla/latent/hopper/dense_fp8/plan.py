"""The calls that the kernel takes, and its launches."""

import torch

from ...._runtime import Descriptor, Device, Operand, Options, Plan, Strided, cdiv, is_aligned, unaligned, varying
from ....cache.formats import VALUE_DIM
from ...attention import DenseAttention
from ...persistent.pieces import LONGEST_AXIS, most_pieces, rounds_of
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
        _launch(plan, call, _new_scratch(call, min(batch, workers), 2 * workers * lines) if splits else None)
    elif (most := most_pieces(cdiv(call.longest, KEYS.value), workers)) == 1:
        _launch(plan, call, None)
    else:
        rounds = rounds_of(batch, 4 * most * lines * VALUE_DIM, plan.device)
        merges, sums, logs = _new_scratch(call, rounds[0][1], rounds[0][1] * most * lines)
        for start, stop in rounds:
            own = {name: getattr(call, name)[start:stop] for name in ("q", "table", "lengths", "out", "lse")}
            _launch(plan, call._replace(**own), (merges[: stop - start], sums, logs), (most,))


def _new_scratch(call: DenseAttention, entries: int, lines: int) -> tuple[Operand, ...]:
    new = call.lse.new_empty
    return new(entries, 3, dtype=torch.int32), new(lines, VALUE_DIM), new(lines)


def _launch(plan: Plan, call: DenseAttention, scratch: tuple[Operand, ...] | None, most: tuple[int, ...] = ()) -> None:
    batch, kv_heads, rows, _ = call.q.shape
    lines, splits, (tile_rows, tiles, workers) = kv_heads * rows, scratch is not None, _tiles(call, plan.device)
    merges, sums, logs = scratch or (call.lengths, call.lse, call.lse)
    outputs = Outputs(call.out, unaligned(call.lse) if most else call.lse, varying(lines), sums, logs)
    cache, (descale_q, descale_k) = _halfwords(call.cache), call.descales
    plan.launch(
        attend_share,
        (tiles, workers if splits else min(batch, LONGEST_AXIS)),
        Options(warps=4),
        queries=Queries(Strided.of_rows(call.q.view(torch.int16)), *varying((rows, call.causal_tokens))),
        values=Descriptor(cache, [1, KEYS.value, VALUES.value], swizzled(VALUES.value, 3)),
        rope=Descriptor(cache, [1, KEYS.value, ROPE.value], swizzled(ROPE.value, 3)),
        table=varying(Table(unaligned(call.table), call.table.stride(0), cache.shape[1] // KEYS.value)),
        requests=varying(Requests(batch, unaligned(call.lengths), call.longest, unaligned(merges), most)),
        scales=Scales(call.scale, unaligned(descale_q), unaligned(descale_k)),
        outputs=outputs,
        ROWS=tile_rows,
        SPLITS=splits,
    )
    if splits:
        if most:  # this decides the order of the sum, so it must not follow the batch
            parts, merged_lines, channels = 8, 1, VALUE_DIM
        else:
            parts, merged_lines, channels = (64, 1, 128) if workers > 8 * batch else (4, 4, VALUE_DIM)
        plan.launch(
            merge_shares,
            (cdiv(lines, merged_lines), VALUE_DIM // channels, merges.shape[0]),
            Options(warps=4, overlaps=True),
            merges=merges,
            outputs=outputs,
            IN_PIECES=bool(most),
            PARTS=parts,
            LINES=merged_lines,
            CHANNELS=channels,
        )
