"""How a call is divided among a persistent kernel's programs, on either path, and the scratch that this takes."""

from typing import NamedTuple

import torch

from .._runtime import Plan, unaligned
from .arguments import Inputs, Outputs, Partials, count_tiles, inputs_of, outputs_of
from .call import Call, Invariant, Lean
from .schedule import INVARIANT_CHUNK, TILE_HEADS, Tiling, Work, divide_programs, inverse_of

# Batch invariance takes the requests in rounds if their chunks might need more.
_MOST_CHUNK_BYTES = 256 << 20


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
    cells = tiling.request_cells, tiling.least_share
    whole = Work(0, batch, tiles, tiling.heads, per_tile, inverse_of(programs), *cells, int(are_few))
    if isinstance(call.algorithm, Invariant):
        call, works = _invariant_rounds(plan, call, whole)
    else:
        works = [whole if partials else with_counts(whole, call)]
    return programs, [Round(inputs_of(call), outputs_of(call), partials, work) for work in works]


def with_counts(work: Work, call: Call) -> Work:
    return work._replace(chunks=call.attn_logits.shape[2], counts=unaligned(call.algorithm.counts))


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
    room = _MOST_CHUNK_BYTES // (4 * heads * value_size)
    listed = call.operands.kv_indices.shape[0]
    rows, requests = min(listed // INVARIANT_CHUNK.value + batch * short, batch * most), batch
    if rows > room:
        requests = min(max(room // most, 1), batch)
        rows = requests * most
    logs = plan.empty((rows, heads), torch.float32)
    logits = logs.new_empty((rows, 1, heads, value_size)).transpose(1, 2)
    whole = whole._replace(chunks=most, short_chunks=short)
    rounds = [whole._replace(start=start, stop=min(start + requests, batch)) for start in range(0, batch, requests)]
    return call._replace(attn_logits=logits, attn_lse=logs), rounds
