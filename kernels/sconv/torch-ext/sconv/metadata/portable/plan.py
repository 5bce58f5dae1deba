"""The one launch of a step's metadata."""

from ..._runtime import Plan, Strided, cdiv
from ...portable import tiles
from ...portable.launch import launch
from ..keys import HIS_ONES, HIS_SEQ_MINUS_EXT, KEYS
from ..op import Decode, Extend
from .kernels import RAGGED_BLOCK, fill_ragged, fill_uniform


def build(plan: Plan, call: Decode | Extend) -> None:
    tokens = call.batch if isinstance(call, Decode) else call.tokens
    entries, outputs = max(call.batch, tokens, 1), call[-len(KEYS) :]
    step = {"slots": Strided.of(call.slots), "outputs": outputs, "batch": call.batch, "tokens": tokens}
    if isinstance(call, Decode) or call.mode == HIS_ONES:
        tile, length = tiles.uniform_metadata_tile(), 1 if isinstance(call, Decode) else call.length
        launch(plan, fill_uniform, tile.programs(entries, 1), tile.warps, **step, length=length, BLOCK=tile.rows)
    else:
        # One element for each thread, so that tensors of every dtype share a layout.
        programs, warps = cdiv(entries, RAGGED_BLOCK.value), RAGGED_BLOCK.value // 32
        seen, counts_new = Strided.of(call.seen), call.mode == HIS_SEQ_MINUS_EXT
        launch(plan, fill_ragged, programs, warps, **step, lengths=call.lengths, seen=seen, COUNTS_NEW=counts_new)
