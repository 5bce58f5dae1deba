"""The launches of sparse and dense attention.

An absent tensor is passed as another of its dtype and never accessed, so that it compiles no new variant. Nor is a
binary specialised on sizes or on the indices' alignment: that would gain nothing, and recompile as they change.
"""

import math

from ..._runtime import Operand, Options, Plan, Strided, cdiv, unaligned, varying
from ...cache.formats import VALUE_DIM
from ...cache.fp8 import converts_fp8
from ...cache.records import Pages, is_word_aligned
from ...programs import rows_per_program
from ..attention import DenseAttention, Keys, SparseAttention
from .dense import PagedKeys, Requests, Rows, attend_part, merge_parts, plan_parts
from .softmax import Outputs, Partials
from .sparse import Heads, Scope, attend_split, merge_splits
from .tiles import choose_spare_parts, choose_splits, choose_tiles

_MERGED_AT_ONCE = 8


def build(plan: Plan, call: SparseAttention | DenseAttention) -> None:
    if call.q.numel() == 0:
        return
    if isinstance(call, DenseAttention):
        _build_dense(plan, call)
    else:
        _build_sparse(plan, call)


def _new_partials(lse: Operand, count: int) -> Partials:
    return Partials(lse.new_empty(count, VALUE_DIM), lse.new_empty(count, 2))


def _rows_of(rope_cache: Operand | None) -> Strided | None:
    return None if rope_cache is None else Strided.of_rows(rope_cache)


def _scope(keys: Keys, topk: int, is_fp8: bool) -> Scope:
    cache, indices, lengths, _ = keys
    return Scope(
        Pages.of(cache),
        row_stride=0 if is_fp8 or cache.shape[1] == 1 else cache.stride(1),
        indices=unaligned(indices),
        request_stride=varying(indices.stride(0)),
        token_stride=varying(indices.stride(1)),
        topk=varying(topk),
        lengths=unaligned(indices if lengths is None else lengths),
        has_lengths=varying(int(lengths is not None)),
    )


def _build_sparse(plan: Plan, call: SparseAttention) -> None:
    batch, s_q, head_count, _ = call.q.shape
    device, is_fp8, lse = plan.device, call.format.is_fp8, call.lse
    main, extra = call.scopes[0], call.scopes[-1]
    topk, extra_topk = main.indices.shape[2], extra.indices.shape[2] if len(call.scopes) == 2 else 0
    tiles = choose_tiles(head_count, is_fp8, device)
    tile_count = batch * s_q * cdiv(head_count, tiles.heads)
    splits = 1 if call.is_batch_invariant else choose_splits(tile_count, topk + extra_topk, device)

    partials = _new_partials(lse, lse.numel() * splits) if splits > 1 else Partials(lse, lse)
    heads = varying(Heads(head_count, unaligned(lse if call.sink is None else call.sink), int(call.sink is not None)))
    outputs = Outputs(call.out, lse, call.max_logits, math.log2(math.e) if call.in_base_2 else None)
    if call.out_stride is not None:
        outputs = outputs._replace(heads=varying(head_count), token_stride=call.out_stride)
    plan.launch(
        attend_split,
        (tile_count, splits),
        Options(tiles.warps, tiles.stages),
        q=Strided.of_rows(call.q),
        s_q=s_q,
        heads=heads,
        scale=call.scale,
        main=_scope(main, topk, is_fp8),
        extra=_scope(extra, extra_topk, is_fp8),
        rope_cache=_rows_of(main.rope_cache),
        partials=partials,
        outputs=outputs,
        FORMAT=call.format,
        EXTRA_FORMAT=call.extra_format,
        IS_PREFILL=call.is_prefill,
        NATIVE_FP8=converts_fp8(device),
        ALIGNED=not is_fp8 or (is_word_aligned(main.cache) and is_word_aligned(extra.cache)),
        BLOCK_HEADS=tiles.heads,
        BLOCK_KEYS=tiles.keys,
    )
    if splits > 1:
        lines = rows_per_program(1, device)
        plan.launch(
            merge_splits,
            (cdiv(lse.numel(), lines),),
            Options(),
            partials=partials,
            splits=splits,
            line_count=lse.numel(),
            heads=heads,
            outputs=outputs,
            BLOCK_LINES=lines,
            BLOCK_SPLITS=_MERGED_AT_ONCE,
        )


def _build_dense(plan: Plan, call: DenseAttention) -> None:
    batch, kv_heads, rows, _ = call.q.shape
    device, cache, table, lse = plan.device, call.cache, call.table, call.lse
    tiles = choose_tiles(rows, bool(call.descales), device)
    request_tiles, request_lines = kv_heads * cdiv(rows, tiles.heads), kv_heads * rows
    spare = 0 if call.is_batch_invariant else choose_spare_parts(request_tiles * tiles.heads, call.longest, device)

    requests = varying(Requests(batch, unaligned(call.lengths), call.longest, unaligned(call.leftpad)))
    pages, page_size, table_stride = varying((*cache.shape[:2], table.stride(0)))
    outputs = Outputs(call.out, lse)
    spares_before, partials = call.lengths, Partials(lse, lse)
    if spare:
        spares_before, partials = call.lengths.new_empty(batch + 1), _new_partials(lse, 2 * spare * request_lines)
        plan.launch(
            plan_parts, (1,), Options(), requests=requests, spare=spare, spares_before=spares_before, BLOCK=1024
        )
    plan.launch(
        attend_part,
        ((batch + spare) * request_tiles,),
        Options(tiles.warps, tiles.stages),
        queries=Rows(Strided.of_rows(call.q), *varying((kv_heads, rows, call.causal_tokens))),
        source=PagedKeys(
            Strided.of_rows(cache), pages, page_size, unaligned(table), table_stride, _rows_of(call.rope_cache)
        ),
        requests=requests,
        scale=call.scale,
        descales=tuple(map(unaligned, call.descales)) or None,
        spare=spare,
        spares_before=spares_before,
        partials=partials,
        outputs=outputs,
        FORMAT=call.format,
        NATIVE_FP8=converts_fp8(device),
        BLOCK_ROWS=tiles.heads,
        BLOCK_KEYS=tiles.keys,
    )
    if spare:
        lines = rows_per_program(1, device)
        plan.launch(
            merge_parts,
            (batch * cdiv(request_lines, lines),),
            Options(),
            spares_before=spares_before,
            partials=partials,
            request_lines=request_lines,
            outputs=outputs,
            BLOCK_LINES=lines,
            BLOCK_SPLITS=_MERGED_AT_ONCE,
        )
