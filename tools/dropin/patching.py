"""`dropin.patch`: a framework's model on these kernels."""

import logging
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from .adapters.changes import Changes, summarise

if TYPE_CHECKING:
    from torch.nn import Module

Model = TypeVar("Model", bound="Module")

LOG = logging.getLogger("dropin")
_RECORD = "_dropin_changes"
# Framework -> its adapters, each a module with `apply(model, changes, **options)`, and the options that it takes.
_ADAPTERS: dict[str, dict[str, tuple[str, ...]]] = {
    "transformers": {"attention": (), "latent": (), "convolution": ()},
    "diffusers": {"wan": ("sparsity", "gates")},
}


def patch(model: Model, *, sparsity: float | None = None, gates: Any = None) -> Model:
    """Put a Transformers or diffusers model on these kernels, in place, and return it. `unpatch` undoes that.

    What was replaced is logged to "dropin" as information, and what was left as a warning, with the reason.

    Args:
        sparsity: for Wan, the share of the key tiles that a query skips. Nothing else changes what a model computes.
        gates: for Wan, the checkpoint that holds `to_gate_compress`, if not the one that the model came from.

    Raises:
        ValueError: if nothing can be replaced, or an option would have no effect. The model is then as it was.
    """
    options = {name: value for name, value in {"sparsity": sparsity, "gates": gates}.items() if value is not None}
    adapters = _adapters_for(model)
    for name, value in options.items():
        if not any(name in taken for taken in adapters.values()):
            raise ValueError(f"{name} applies only to diffusers' Wan, got {name}={value!r} for {type(model).__name__}")
    earlier = vars(model).get(_RECORD)
    unpatch(model)
    try:
        changes = _apply(model, adapters, options)
    except BaseException:
        if earlier:
            _apply(model, adapters, earlier[1])
        raise
    for line in summarise(changes.replaced):
        LOG.info("dropin replaced %s", line)
    for line in summarise(changes.left):
        LOG.warning("dropin left %s", line)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch` on a model and on its parts, and return it."""
    for module in list(_modules_of(model)):
        if record := vars(module).pop(_RECORD, None):
            record[0].undo()
    return model


def _modules_of(model: Any) -> Any:
    from torch.nn import Module

    if not isinstance(model, Module):
        hint = "; of a pipeline, pass its .transformer or .model" if "Pipeline" in type(model).__name__ else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")
    return model.modules()


def _adapters_for(model: "Module") -> dict[str, tuple[str, ...]]:
    """Only those of a framework that the model has classes of, since the other may not be installed."""
    packages = {base.__module__.partition(".")[0] for module in _modules_of(model) for base in type(module).__mro__}
    return {
        f"{__package__}.adapters.{framework}.{name}": taken
        for framework, adapters in _ADAPTERS.items()
        if framework in packages
        for name, taken in adapters.items()
        if find_spec(f"{__package__}.adapters.{framework}.{name}")
    }


def _apply(model: "Module", adapters: dict[str, tuple[str, ...]], options: dict[str, Any]) -> Changes:
    changes = Changes()
    try:
        for path, taken in adapters.items():
            import_module(path).apply(model, changes, **{name: options[name] for name in taken if name in options})
        if not changes.replaced:
            reasons = "; ".join(summarise(changes.left)) or "it has no layer that these kernels serve"
            raise ValueError(f"nothing in model, a {type(model).__name__}, can be replaced: {reasons}")
    except BaseException:
        changes.undo()
        raise
    vars(model)[_RECORD] = (changes, options)
    return changes
