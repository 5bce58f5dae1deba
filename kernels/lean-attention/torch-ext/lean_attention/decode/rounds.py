"""How a call is divided among a persistent kernel's programs, on either path, and the scratch that this takes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime import Device, Options, Plan, cdiv, unaligned
from .arguments import Inputs, Outputs, Partials, count_tiles, inputs_of, outputs_of
from .call import Call, Invariant, Lean
from .schedule import (
    INVARIANT_CHUNK,
    LEAST_INVARIANT_CHUNK,
    TILE_HEADS,
    Tiling,
    Work,
    divide_programs,
    inverse_of,
    row_of_chunks,
)

# Batch invariance takes the requests in rounds if their chunks might need more scratch than usual. Even an empty round
# takes microseconds, so the scratch grows until it has room for some of the longest requests.
_USUAL_CHUNK_BYTES, _MOST_CHUNK_BYTES = 256 << 20, 1 << 30
_LONG_REQUESTS = 32
_MERGES_AT_ONCE = 8  # on a multiprocessor


class Round(NamedTuple):
    """The arguments that every persistent kernel takes. A merge must follow each launch."""

    inputs: Inputs
    outputs: Outputs
    partials: Partials | None  # only under Lean
    work: Work


def divide(plan: Plan, call: Call, tiling: Tiling, are_few: bool = False) -> tuple[int, list[Round]]:
    """The number of programs, and their launches."""
    batch, tiles = call.out.shape[0], count_tiles(call, tiling)
    if not batch or not tiles:
        return 0, []
    partials = _partials(plan, call, tiling.heads) if isinstance(call.algorithm, Lean) else None
    available = partials.logs.shape[0] if partials else plan.device.multiprocessors
    programs, per_tile = divide_programs(available, tiles, batch)
    whole_tokens = 0 if are_few and tiling.whole_tokens else tiling.whole_tokens  # few leave programs to spare
    cells = tiling.request_cells, tiling.least_share, whole_tokens
    whole = Work(0, batch, tiles, tiling.heads, per_tile, inverse_of(programs), *cells, int(are_few))
    if isinstance(call.algorithm, Invariant):
        call, works = _invariant_rounds(plan, call, whole)
    else:
        works = [whole if partials else with_counts(whole, call)]
    return programs, [Round(inputs_of(call), outputs_of(call), partials, work) for work in works]


def merged_at_once(work: Work, programs_each: int, device: Device) -> int:
    """The requests in a grid that merges chunks. A round's is small and loops, since it may find nothing to do."""
    if work.bounds is None:
        return work.stop
    return min(work.stop, cdiv(_MERGES_AT_ONCE * device.multiprocessors, programs_each))


def with_counts(work: Work, call: Call) -> Work:
    return work._replace(chunks=call.attn_logits.shape[2], whole_tokens=None, counts=unaligned(call.algorithm.counts))


def _partials(plan: Plan, call: Call, tile_heads: int) -> Partials:
    logs, records, outputs = call.algorithm
    if tile_heads > TILE_HEADS.value:
        logs = plan.empty((min(logs.shape[0], plan.device.multiprocessors), tile_heads), torch.float32)
        records, outputs = logs.new_empty(logs.shape), logs.new_empty((*logs.shape, call.out.shape[2]))
    return Partials(logs, records.view(torch.int32), outputs)


def _invariant_rounds(plan: Plan, call: Call, whole: Work) -> tuple[Call, list[Work]]:
    """The call with its scratch, which has a row for each chunk of a round."""
    batch, heads, value_size = call.out.shape
    # The batch may not choose this. It gives each program two chunks of a long request that is alone.
    most = 2 * max(plan.device.multiprocessors // whole.tiles, 1)
    short = 4 * TILE_HEADS.value // whole.tile_heads  # a larger tile's chunks cost more to store
    row_bytes = 4 * heads * value_size
    room = min(max(_USUAL_CHUNK_BYTES // row_bytes, _LONG_REQUESTS * most), _MOST_CHUNK_BYTES // row_bytes)
    listed = call.operands.kv_indices.shape[0]
    rows = min(listed // INVARIANT_CHUNK.value + batch * short, batch * most)
    rounds = [whole._replace(chunks=most, short_chunks=short, whole_tokens=None)]
    if rows > room:
        each = max(room - most, most)  # a round's last request may start in the last of these rows
        rounds, rows = _in_rounds(plan, call, rounds[0], int(cdiv(rows, each)), each), each + most
    logs = plan.empty((rows, heads), torch.float32)
    logits = logs.new_empty((rows, 1, heads, value_size)).transpose(1, 2)
    return call._replace(attn_logits=logits, attn_lse=logs), rounds


def _in_rounds(plan: Plan, call: Call, whole: Work, count: int, rows: int) -> list[Work]:
    """The host knows only how long the requests could be. The GPU fills the first rounds, and leaves the rest empty."""
    bounds, indptr = plan.empty((count + 1,), torch.int32), call.operands.kv_indptr
    plan.launch(bound_rounds, (count + 1,), Options(warps=4), indptr=indptr, work=whole, rows=rows, bounds=bounds)
    uncut = INVARIANT_CHUNK if whole.short_chunks == 1 else LEAST_INVARIANT_CHUNK
    return [whole._replace(whole_tokens=uncut.value, bounds=unaligned(bounds[number:])) for number in range(count)]


@triton.jit(do_not_specialize=["work", "rows"], do_not_specialize_on_alignment=["indptr"])
def bound_rounds(indptr: tl.tensor, work: Work, rows: tl.tensor, bounds: tl.tensor) -> None:
    """A round takes the requests whose chunks would start within its `rows`, if all had one scratch."""
    lanes = tl.arange(0, 512)
    earlier = tl.zeros_like(lanes)
    for first in range(0, work.stop, lanes.shape[0]):
        row = row_of_chunks(indptr, work, tl.minimum(first + lanes, work.stop - 1).to(tl.int64))
        earlier += ((first + lanes < work.stop) & (row // rows < tl.program_id(0))).to(tl.int32)
    tl.store(bounds + tl.program_id(0), tl.sum(earlier, 0))
