"""Keys for `score_mod` functions, since a function cannot be an argument of a registered op."""

from typing import Any

import torch
from triton.runtime import KernelInterface

# Holding each function keeps its id, and so its key, from being reused.
_FUNCTIONS: dict[str, Any] = {"": None}


def register(score_mod: Any) -> str:
    if torch.compiler.is_dynamo_compiling():
        # Traced code in torch 2.11 can neither take a Triton function's id nor pass it to an untraced helper.
        from torch._dynamo.comptime import comptime

        comptime(_add_traced)
    else:
        _add(score_mod)
    # Reading the key from the function also makes a compiled graph guard on it.
    return score_mod._score_mod_key


def find(key: str) -> Any:
    """The function that `register` gave this key, or None for the empty key."""
    return _FUNCTIONS[key]


def _add(score_mod: Any) -> None:
    if not isinstance(score_mod, KernelInterface):
        raise TypeError(f"score_mod must be a @triton.jit function, got {score_mod!r}")
    score_mod._score_mod_key = str(id(score_mod))
    _FUNCTIONS[score_mod._score_mod_key] = score_mod


def _add_traced(context: Any) -> None:
    variable = context.get_local("score_mod")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    # Dynamo has a wrapper for Triton functions only where there is a GPU.
    _add(variable.kernel if hasattr(variable, "kernel") else variable.value)
