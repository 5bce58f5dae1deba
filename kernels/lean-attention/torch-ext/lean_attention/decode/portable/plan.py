"""The launches of Lean and of split-K. Each attends, and then merges."""

from typing import Any

from ..._runtime import Options, Plan, Strided
from .. import score_mod_registry
from ..arguments import channels_for, count_tiles, inputs_of, outputs_of
from ..call import Call, SplitK
from ..rounds import Round, divide, merged_at_once, with_counts
from ..schedule import TILE_HEADS, Tiling, Work
from .kernels import attend_lean, attend_split, merge_lean, merge_splits
from .tiles import lean_tiles, split_tiles

_TILING = Tiling(TILE_HEADS.value)


def build(plan: Plan, call: Call) -> None:
    common = _score_mod_arguments(call) | {"OVERLAPS": plan.device.overlaps}
    if isinstance(call.algorithm, SplitK):
        batch, tiles = call.out.shape[0], count_tiles(call, _TILING)
        inputs, outputs = inputs_of(call), outputs_of(call)
        work = with_counts(Work(0, batch, tiles, _TILING.heads), call)
        form, options = split_tiles(call, plan.device)
        grid = batch * tiles, work.chunks
        plan.launch(attend_split, grid, options, inputs=inputs, outputs=outputs, work=work, **common, FORM=form)
        _add_merge(plan, call, Round(inputs, outputs, None, work), 0)
    else:
        form, options = lean_tiles(call, plan.device)
        programs, rounds = divide(plan, call, _TILING)
        for arguments in rounds:
            plan.launch(attend_lean, (programs,), options, **arguments._asdict(), **common, FORM=form)
            _add_merge(plan, call, arguments, programs)


def _add_merge(plan: Plan, call: Call, merged: Round, programs: int) -> None:
    (_, heads, value_dim), overlaps = call.out.shape, plan.device.overlaps
    channels, (inputs, outputs, partials, work) = channels_for(value_dim), merged
    common = {"outputs": outputs, "VALUE_DIM": value_dim, "CHANNELS": channels, "OVERLAPS": overlaps}
    if partials:
        options = Options(warps=4, overlaps=overlaps)
        parts = min(8192 // channels, 64)
        grid: tuple[int, ...] = programs, min(call.group, _TILING.heads)
        plan.launch(merge_lean, grid, options, **common, partials=partials, group=call.group, PARTS=parts)
    else:
        # Batch invariance may give a request hundreds of chunks.
        warps = max(channels // 128, 1) if work.counts is None else 1
        parts = max(min(2048 * warps // channels, 16), 4)
        common |= {"indptr": inputs.indptr, "work": work, "heads": heads, "PARTS": parts}
        grid = (merged_at_once(work, heads, plan.device) * heads,)
        plan.launch(merge_splits, grid, Options(warps, overlaps=overlaps), **common)


def _score_mod_arguments(call: Call) -> dict[str, Any]:
    aux = call.operands.aux
    return {
        "aux": None if aux is None else Strided.of_rows(aux),
        "aux_length": 0 if aux is None else aux.shape[2],
        "SCORE_MOD": score_mod_registry.find(call.operands.score_mod_key),
    }
