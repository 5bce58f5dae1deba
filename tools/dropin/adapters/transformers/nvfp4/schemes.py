"""Which of a checkpoint's `quantization_config`s describe NVFP4 and nothing else."""

from collections.abc import Iterator, Mapping
from typing import Any

MODELOPT, COMPRESSED_TENSORS = "modelopt", "compressed-tensors"
FORMAT = "nvfp4-pack-quantized"
NUMBERS: dict[str, Any] = {"num_bits": 4, "type": "float", "group_size": 16}
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")


def mentions_nvfp4(settings: Mapping[str, Any]) -> bool:
    return any(_is_nvfp4(group.get("weights")) for group in _groups(settings).values())


def obstacles(settings: Mapping[str, Any]) -> Iterator[str]:
    """What in these settings of ModelOpt or compressed-tensors these kernels cannot honour."""
    if settings["quant_method"] == MODELOPT:
        if (algorithm := settings.get("quant_algo")) not in _ALGORITHMS:
            yield f"quant_algo is {algorithm!r}, not {' or '.join(_ALGORITHMS)}"
        return
    if not _groups(settings):
        yield "config_groups is empty"
    if (status := settings.get("quantization_status")) != "compressed":
        yield f"quantization_status is {status!r}, not 'compressed'"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"sparsity_config has the format {sparsity!r}"
    for name, group in _groups(settings).items():
        if not _is_nvfp4(group.get("weights")):
            yield f"the weights of {name} are not NVFP4"
        elif (stored_as := group.get("format") or settings.get("format")) != FORMAT:
            yield f"the format of {name} is {stored_as!r}, not {FORMAT!r}"
        if group.get("input_activations") and not _is_nvfp4(group["input_activations"]):
            yield f"the input_activations of {name} are not NVFP4"
        if group.get("output_activations"):
            yield f"{name} has output_activations"


def _groups(settings: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """A preset, which is only a name with a list of targets, is left to compressed-tensors."""
    groups = settings.get("config_groups") or {}
    return {name: group if isinstance(group, Mapping) else {} for name, group in groups.items()}


def _is_nvfp4(numbers: Mapping[str, Any] | None) -> bool:
    return numbers is not None and all(numbers.get(field) == value for field, value in NUMBERS.items())
