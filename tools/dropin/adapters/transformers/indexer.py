"""The DSA families on the indexer: which layers are taken, and what then runs in place of their `forward`.

That method scores the keys in the midst of its other work, so it is replaced whole.
"""

import functools
import hashlib
import inspect
import re
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..changes import Changes
from ..fallback import note_fallback, wrong_device
from . import indexer_inputs as inputs

# By folder of `transformers.models`: how its indexer makes queries and keys, and a digest of the code that this and
# `indexer_selection` stand for. If a release changes that code, our copy would silently choose other keys.
KNOWN_INDEXERS = {
    "axk2": (inputs.half_split, "31689265d851"),
    "deepseek_v32": (inputs.half_split, "31689265d851"),
    "deepseek_v4": (inputs.compressed, "81b5aa785222"),
    "dots3_note": (inputs.interleaved, "2e2bbe145654"),
    "glm5_next": (inputs.pooled, "267f01867908"),
    "glm_moe_dsa": (inputs.interleaved, "2e2bbe145654"),
    "hy_v4": (inputs.rotated_last, "60856dd74753"),
    "hy_v4_vl": (inputs.rotated_last, "60856dd74753"),
    "mistral_large4": (inputs.scaled_by_position, "663ebba10d4e"),
}
_REPLACED_CODE = ("select_indexer_tokens", "select_compression_indices", "DeepseekV4IndexerScorer")
_CHANNELS = (32, 64, 128)


def apply(model: Module, changes: Changes, fp8_indexer: bool = False) -> None:
    replaced_before = len(changes.replaced)
    for name, layer in model.named_modules():
        if not type(layer).__name__.endswith("Indexer"):
            continue
        # accelerate keeps the method there, and calls it from a `forward` of its own.
        method = "_old_forward" if "_old_forward" in vars(layer) else "forward"
        if reason := _unfit_layer(layer, getattr(layer, method)):
            changes.leave(name, reason)
        else:
            # Imported late, since that loads the indexer.
            from .indexer_selection import select

            changes.set(layer, method, partial(_forward, layer, _known(type(layer))[0], select, fp8_indexer))
            changes.replace(name, f"chooses keys with the indexer{', in FP8 for a prefill' if fp8_indexer else ''}")
    if fp8_indexer and len(changes.replaced) == replaced_before:
        raise ValueError(f"fp8_indexer needs a DSA indexer that can be replaced, got a {type(model).__name__}")


@functools.cache
def digest(indexer: type) -> str | None:
    """Of the source, but for its comments and spacing."""
    module = sys.modules[indexer.__module__]
    parts = [vars(indexer)["forward"], *(getattr(module, name) for name in _REPLACED_CODE if hasattr(module, name))]
    try:
        source = "".join(map(inspect.getsource, parts))
    except OSError:
        return None
    return hashlib.sha256(re.sub(r'(?s)""".*?"""|#[^\n]*|\s', "", source).encode()).hexdigest()[:12]


def _known(indexer: type) -> Any:
    match = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\1", indexer.__module__)
    return match and KNOWN_INDEXERS.get(match[1])


def _unfit_layer(layer: Any, forward: Any) -> str | None:
    indexer: Any = type(layer)
    if getattr(forward, "func", None) is _forward:
        return "it was patched as part of another model"
    if not (known := _known(indexer)):
        return f"{indexer.__name__} is not one of the DSA indexers that dropin knows"
    if getattr(forward, "__func__", None) is not indexer.forward or digest(indexer) != known[1]:
        return f"{indexer.__name__}'s code is not that of Transformers 5.27.1"
    if layer.head_dim not in _CHANNELS:
        return f"its heads have {layer.head_dim} channels, and the indexer takes 32, 64 or 128"
    return None


@torch.no_grad()
def _forward(layer: Any, project: Any, select: Any, fp8: bool, *args: Any, **kwargs: Any) -> Tensor:
    if reason := _unfit_call(args[0] if args else kwargs["hidden_states"], kwargs):
        note_fallback(type(layer).__name__, reason)
        return type(layer).forward(layer, *args, **kwargs)
    return select(layer, project(layer, *args, **kwargs), fp8)


def _unfit_call(hidden_states: Tensor, kwargs: dict[str, Any]) -> str | None:
    if hidden_states.dtype not in (torch.bfloat16, torch.float16):
        return f"the indexer takes bfloat16 or float16, not {hidden_states.dtype}"
    if torch.is_autocast_enabled(hidden_states.device.type):
        return "autocast lowers the precision of its scores"
    if "past_key_values" in kwargs:
        return "it is given past_key_values, and not cache"
    return "it has no tokens" if 0 in hidden_states.shape else wrong_device(hidden_states)
