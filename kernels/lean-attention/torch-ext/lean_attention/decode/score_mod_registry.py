"""Keys for `score_mod` functions, since a function can be an argument of neither a plan nor a registered op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import KernelInterface

# Holding each function keeps its id, and so its key, from being reused.
_FUNCTIONS: dict[str, Any] = {"": None}
# The key of the function that Dynamo last met in its wrapper. Dynamo traces under a lock.
_wrapped_key = ""


def key_and_aux(score_mod: Any, aux_tensors: Sequence[Tensor] | None) -> tuple[str, Tensor | None]:
    """The function's key and the one tensor that it reads. Without a function the key is empty."""
    if score_mod is None:
        return "", None
    key = _register(score_mod)
    if not isinstance(aux_tensors, (list, tuple)):
        raise TypeError(f"score_mod needs aux_tensors to be a list of one tensor, got {type(aux_tensors).__name__}")
    if len(aux_tensors) != 1:
        raise ValueError(f"score_mod needs aux_tensors to hold exactly one tensor, got {len(aux_tensors)}")
    return key, aux_tensors[0]


def _register(score_mod: Any) -> str:
    if not torch.compiler.is_dynamo_compiling():
        return _add(score_mod)
    # Traced code in torch 2.11 can neither take a Triton function's id nor pass it to an untraced helper.
    from torch._dynamo.comptime import comptime

    comptime(_add_traced)
    # Dynamo guards on a function that it wraps, but cannot read its attributes. Otherwise the read is the guard.
    return _last_wrapped_key() or score_mod._score_mod_key


def find(key: str) -> Any:
    """The function with this key, or None for the empty key."""
    return _FUNCTIONS[key]


def _add(score_mod: Any) -> str:
    if not isinstance(score_mod, KernelInterface):
        raise TypeError(f"score_mod must be a @triton.jit function, got {score_mod!r}")
    score_mod._score_mod_key = str(id(score_mod))
    _FUNCTIONS[score_mod._score_mod_key] = score_mod
    return score_mod._score_mod_key


def _add_traced(context: Any) -> None:
    global _wrapped_key
    variable = context.get_local("score_mod")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    # Dynamo has a wrapper for Triton functions only where there is a GPU.
    is_wrapped = hasattr(variable, "kernel")
    key = _add(variable.kernel if is_wrapped else variable.value)
    _wrapped_key = key if is_wrapped else ""


@torch.compiler.assume_constant_result
def _last_wrapped_key() -> str:
    return _wrapped_key
