"""Finding the layers that call Transformers' two convolution functions, and giving them sconv.

The functions are globals of each model's module, but `kernels` routes every call through a wrapper that belongs to the
calling layer. Only those wrappers change here, so other models of the class do not.
"""

from types import MethodType

from torch import nn

from ..changes import Changes

_NAMES = ("causal_conv1d_fn", "causal_conv1d_update")
# If `kernelize` replaced this one, the two above may never be called.
_CALLER = "causal_conv1d_forward"


def apply(model: nn.Module, changes: Changes) -> None:
    for name, layer in model.named_modules():
        wrappers = vars(layer).get("_kernel_funcs", {})
        if "dynamic_causal_conv1d_fn" in wrappers:
            changes.leave(name, "its convolution has other weights for each token, which sconv does not take")
        if not any(function in wrappers for function in _NAMES):
            continue
        from . import convolution_calls  # which loads sconv, and most models have no use for that

        if reason := _reason_to_leave(layer, wrappers):
            changes.leave(name, reason)
            continue
        for function in _NAMES:
            if wrapper := wrappers.get(function):
                changes.set(wrapper, "forward", MethodType(getattr(convolution_calls, function), wrapper))
        changes.replace(name, "its convolution runs on sconv")


def _reason_to_leave(layer: nn.Module, wrappers: dict[str, nn.Module]) -> str | None:
    from .convolution_calls import unserved_form

    routes = [layer, *(wrappers[function] for function in (*_NAMES, _CALLER) if function in wrappers)]
    if any("_kernel_repo" in vars(route) for route in routes):
        return "kernelize has already given its convolution a kernel"
    convolution = getattr(layer, "conv1d", None) or getattr(layer, "conv", None)
    activation = getattr(layer, "activation", None)
    if not isinstance(convolution, nn.Conv1d):
        return None  # each call is still judged by its arguments
    return unserved_form(convolution.kernel_size[0], activation if isinstance(activation, str) else None)
