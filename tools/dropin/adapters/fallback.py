"""Telling users of a call that goes to the framework's own code."""

import functools
import logging

import torch
import triton

_INTERPRETED = triton.knobs.runtime.interpret


def wrong_device(tensor: torch.Tensor) -> str | None:
    """Asked at each call, since a model is often patched on the CPU and moved later."""
    return None if tensor.is_cuda or (_INTERPRETED and tensor.is_cpu) else f"its input is on {tensor.device.type}"


def note_fallback(what: str, reason: str) -> None:
    """Warn once for each reason. Under `torch.compile` it is silent, since logging would break the graph."""
    if not torch.compiler.is_compiling():
        _warn_once(what, reason)


@functools.cache
def _warn_once(what: str, reason: str) -> None:
    logging.getLogger("dropin").warning("dropin: %s runs on the framework's own code, because %s", what, reason)
