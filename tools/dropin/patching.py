"""`dropin.patch`: a framework's model on these kernels."""

import logging
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from .adapters.changes import Changes, summarise

if TYPE_CHECKING:
    from torch.nn import Module

Model = TypeVar("Model", bound="Module")

LOG = logging.getLogger("dropin")
_RECORD = "_dropin_changes"
# Framework -> its adapters, each a module with `apply(model, changes, **options)`, and the options that it takes.
_ADAPTERS: dict[str, dict[str, tuple[str, ...]]] = {
    "transformers": {"attention": (), "latent": (), "indexer": ("fp8_indexer",), "convolution": ()},
    "diffusers": {"wan": ("sparsity", "gates")},
}


def patch(model: Model, *, sparsity: float | None = None, gates: Any = None, fp8_indexer: bool = False) -> Model:
    """Put a Transformers or diffusers model on these kernels, in place, and return it. `unpatch` undoes that.

    What was replaced is logged to "dropin" as information, and what was left as a warning, with the reason.

    Args:
        sparsity: for Wan, the share of the key tiles that a query skips.
        gates: for Wan, the checkpoint or state dict that holds `to_gate_compress`, if not the one that the model came
            from; `{}` for none. A model that is patched again keeps the gates that it has.
        fp8_indexer: for DSA models, round the indexer's queries and keys to FP8 in a prefill. Some chosen keys then
            differ. Only this and `sparsity` change what a model computes.

    Raises:
        ValueError: if nothing can be replaced, or an option would have no effect. The model is then as it was.
    """
    if not isinstance(fp8_indexer, bool):
        raise TypeError(f"fp8_indexer must be True or False, got {fp8_indexer!r}")
    given = {"sparsity": sparsity, "gates": gates, "fp8_indexer": fp8_indexer or None}
    options = {name: value for name, value in given.items() if value is not None}
    adapters = _adapters_for(model)
    for name, value in options.items():
        if not any(name in taken for taken in adapters.values()):
            shown = f"a {type(value).__name__}" if isinstance(value, Mapping) else f"{name}={value!r}"
            models = "Transformers' DSA models" if name == "fp8_indexer" else "diffusers' Wan"
            raise ValueError(f"{name} applies only to {models}, got {shown} for {type(model).__name__}")
    earlier = _undo_all(model)
    kept = {key: value for _, undone, _ in earlier for key, value in undone.kept.items()}
    try:
        changes = _apply(model, options, kept)
    except BaseException:
        for module, undone, its_options in reversed(earlier):
            _apply(module, its_options, undone.kept)
        raise
    for line in summarise(changes.replaced):
        LOG.info("dropin replaced %s", line)
    for line in summarise(changes.left):
        LOG.warning("dropin left %s", line)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch` on a model and on its parts, and return it."""
    _undo_all(model)
    return model


def _undo_all(model: "Module") -> list[tuple["Module", Changes, dict[str, Any]]]:
    """Parts go first. Patching a model undoes the patches of its parts, so any that they have are newer than its."""
    records = []
    for module in reversed(list(_modules_of(model))):
        if record := vars(module).pop(_RECORD, None):
            record[0].undo()
            records.append((module, *record))
    return records


def _modules_of(model: Any) -> Any:
    from torch.nn import Module

    if not isinstance(model, Module):
        hint = "; of a pipeline, pass its .transformer or .model" if "Pipeline" in type(model).__name__ else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")
    return model.modules()


def _adapters_for(model: "Module") -> dict[str, tuple[str, ...]]:
    """Only those of a framework that the model has classes of, since the other may not be installed."""
    # Imported late, so that `import dropin` stays quick.
    from .requirements import require_framework

    packages = {base.__module__.partition(".")[0] for module in _modules_of(model) for base in type(module).__mro__}
    for framework in packages & _ADAPTERS.keys():
        require_framework(framework)
    return {
        f"{__package__}.adapters.{framework}.{name}": taken
        for framework, adapters in _ADAPTERS.items()
        if framework in packages
        for name, taken in adapters.items()
    }


def _apply(model: "Module", options: dict[str, Any], kept: dict[Any, Any]) -> Changes:
    changes = Changes(kept=dict(kept))
    try:
        for path, taken in _adapters_for(model).items():
            import_module(path).apply(model, changes, **{name: options[name] for name in taken if name in options})
        if not changes.replaced:
            reasons = "; ".join(summarise(changes.left)) or "it has no layer that these kernels serve"
            raise ValueError(f"nothing in model, a {type(model).__name__}, can be replaced: {reasons}")
    except BaseException:
        changes.undo()
        raise
    # The gates are layers of the model by now, which `changes` hands on. Their source may be large, or gone.
    vars(model)[_RECORD] = (changes, {name: value for name, value in options.items() if name != "gates"})
    return changes
