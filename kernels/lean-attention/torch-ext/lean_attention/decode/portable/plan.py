"""The launches of Lean and of split-K. Each attends, and then merges."""

from typing import Any

from ..._runtime import Options, Plan, Strided
from .. import score_mod_registry
from ..arguments import count_tiles, inputs_of, lean_arguments, outputs_of
from ..call import Call, Lean
from ..merge import add_lean_merge
from .kernels import attend_lean, attend_split, merge_splits
from .tiles import lean_tiles, split_tiles


def build(plan: Plan, call: Call) -> None:
    (_lean if isinstance(call.algorithm, Lean) else _split_k)(plan, call)


def _score_mod_arguments(call: Call) -> dict[str, Any]:
    aux = call.operands.aux
    return {
        "aux": None if aux is None else Strided.of_rows(aux),
        "aux_length": 0 if aux is None else aux.shape[2],
        "SCORE_MOD": score_mod_registry.find(call.operands.score_mod_key),
    }


def _lean(plan: Plan, call: Call) -> None:
    arguments, programs = lean_arguments(call)
    form, options = lean_tiles(call, plan.device)
    common = arguments._asdict() | _score_mod_arguments(call)
    plan.launch(attend_lean, (programs,), options, **common, FORM=form, OVERLAPS=plan.device.overlaps)
    add_lean_merge(plan, call, arguments, programs)


def _split_k(plan: Plan, call: Call) -> None:
    batch, heads, value_dim = call.out.shape
    outputs, tiles, overlaps = outputs_of(call), count_tiles(call), plan.device.overlaps
    form, options = split_tiles(call, plan.device)
    plan.launch(
        attend_split,
        (batch * tiles, outputs.splits),
        options,
        inputs=inputs_of(call),
        outputs=outputs,
        counts=call.algorithm.counts,
        tiles=tiles,
        **_score_mod_arguments(call),
        FORM=form,
        OVERLAPS=overlaps,
    )
    plan.launch(
        merge_splits,
        (batch * heads,),
        Options(warps=1, overlaps=overlaps),
        outputs=outputs,
        indptr=call.operands.kv_indptr,
        counts=call.algorithm.counts,
        heads=heads,
        VALUE_DIM=value_dim,
        CHANNELS=form.value_channels,
        PARTS=max(min(2048 // form.value_channels, 16), 4),
        OVERLAPS=overlaps,
    )
