"""What configs, headers and markers say about a layer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..layouts import BLOCK, SfLayout
from ..operands import check_block_size, check_option
from .files import parse_object
from .stored import Found

LAYOUT_NAMES = {"linear": SfLayout.layout_linear, "128x4": SfLayout.layout_128x4, "swizzled": SfLayout.layout_128x4}
_LAYOUT_SETTINGS = ("scale_layout", "checkpoint_weight_scale_layout")  # FastVideo's and SGLang's
_SWIZZLE_SETTING = "enable_swizzle_layout"  # ModelOpt's
_NIBBLE_SETTING = "swap_weight_nibbles"  # SGLang's
# A group size of the rotation is harmless, since `convrot` itself is refused.
_MARKER_FIELDS = {"format", "group_size", "orig_dtype", "orig_shape", "full_precision_matrix_mult", "convrot_groupsize"}


class Declared(NamedTuple):
    """None is for what nothing declares."""

    layout: SfLayout | None = None
    high_nibble_first: bool | None = None
    shape: tuple[int, ...] | None = None  # before padding
    weight_only: bool = False
    post_processed: bool = False  # by ModelOpt, which may then have padded and tiled, and does not record it
    layout_is_callers: bool = False


def read_declarations(found: Found, name: str, given: Declared) -> Declared:
    """The caller's options, `given`, overrule the checkpoint."""
    declared = _from_checkpoint(found, name, given)
    if given.layout is not None:
        declared = declared._replace(layout=given.layout, layout_is_callers=True)
    if given.high_nibble_first is not None:
        declared = declared._replace(high_nibble_first=given.high_nibble_first)
    return declared._replace(weight_only=given.weight_only or declared.weight_only)


def _from_checkpoint(found: Found, name: str, given: Declared) -> Declared:
    """The nearest statement wins: the layer's marker, the file's header, then the folder's config."""
    in_header = _header_field(found, "quantization_config")
    settings = {**found.config, **in_header}
    _refuse_transforms(settings, name)
    if marker := found.tensors.get("comfy_quant"):
        check_option(f"the dtype of {marker.key}", marker.dtype, (torch.uint8,))
        return _from_marker(parse_object(bytes(marker.whole().flatten().tolist()), marker.key), marker.key)
    by_modelopt = _is_modelopts(in_header)
    # ModelOpt writes ComfyUI's table too, whatever the layout, and never swaps the nibbles.
    entry = None if by_modelopt else _entry(_header_field(found, "_quantization_metadata").get("layers"), name)
    if entry is not None:
        return _from_marker(entry, f"the _quantization_metadata of {name!r}")
    declared = _from_settings({key: value for key, value in settings.items() if not _is_overruled(key, given)})
    if declared.high_nibble_first is None and (_is_modelopts(settings) or declared.layout is not None):
        declared = declared._replace(high_nibble_first=False)
    shape = found.tensors.get("weight_shape")
    sizes = None if shape is None else tuple(shape.whole().flatten().tolist())
    return declared._replace(shape=sizes, post_processed=by_modelopt)


def _header_field(found: Found, field: str) -> dict[str, Any]:
    return parse_object(found.metadata[field], f"the header's {field}") if field in found.metadata else {}


def _is_modelopts(settings: Mapping[str, Any]) -> bool:
    return "quant_algo" in settings


def _entry(layers: object, name: str) -> Mapping[str, Any] | None:
    """The table's names may lack the keys' prefix, such as `model.diffusion_model.`."""
    parts = name.split(".")
    for tail in (".".join(parts[start:]) for start in range(len(parts))):
        if isinstance(layers, dict) and tail in layers:
            return layers[tail] if isinstance(layers[tail], dict) else {"format": layers[tail]}
    return None


def _from_marker(marker: Mapping[str, Any], origin: str) -> Declared:
    check_option(f"the format in {origin}", marker.get("format"), ("nvfp4",))
    check_block_size(f"the group_size in {origin}", marker.get("group_size", BLOCK))
    if strangers := {field: value for field, value in marker.items() if value and field not in _MARKER_FIELDS}:
        raise ValueError(f"{origin} holds {strangers}, which an NVFP4 layer cannot honour")
    shape = marker.get("orig_shape")
    if shape is not None and not isinstance(shape, list):
        raise ValueError(f"the orig_shape in {origin} must be a list, got {shape!r}")
    weight_only = bool(marker.get("full_precision_matrix_mult"))
    return Declared(SfLayout.layout_128x4, True, None if shape is None else tuple(shape), weight_only)


def _is_overruled(setting: str, given: Declared) -> bool:
    """A shuffle may move codes and scales alike, so only both options together speak for it."""
    has_layout, has_order = given.layout is not None, given.high_nibble_first is not None
    if "shuffl" in setting:
        return has_layout and has_order
    if "nibble" in setting:
        return has_order
    return has_layout


def _from_settings(settings: Mapping[str, Any]) -> Declared:
    layout = None
    for setting, value in settings.items():
        if setting in _LAYOUT_SETTINGS and value is not None:
            check_option(f"the config's {setting}", value, list(LAYOUT_NAMES))
            layout = LAYOUT_NAMES[value]
        elif setting == _SWIZZLE_SETTING and value is not None:
            check_option(f"the config's {setting}", value, (True, False))
            layout = SfLayout.layout_128x4 if value else SfLayout.layout_linear
        elif setting == _NIBBLE_SETTING:
            check_option(f"the config's {setting}", value, (True, False, None))
        elif value and re.search("swizzl|shuffl|nibble|scale_layout", setting):
            raise ValueError(
                f"the config holds {setting}={value!r}, an arrangement that NVFP4Linear does not know. "
                "If scale_layout and high_nibble_first describe it, pass them"
            )
    return Declared(layout, settings.get(_NIBBLE_SETTING))


def _refuse_transforms(settings: Mapping[str, Any], name: str) -> None:
    """compressed-tensors may save a rotation that layers share under just one of their names."""

    def matches(patterns: list[str] | str) -> bool:
        try:
            return any(
                re.match(pattern[3:], name) if pattern.startswith("re:") else pattern in (name, "Linear")
                for pattern in ([patterns] if isinstance(patterns, str) else patterns)
            )
        except re.error as error:
            raise ValueError(f"the config's transform_config has a bad pattern in {patterns!r}: {error}") from None

    for group, scheme in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
        for use in scheme.get("apply", ()):
            is_online = use.get("location") in ("input", "output")
            if is_online and matches(use.get("targets", [])) and not matches(use.get("ignore") or []):
                raise ValueError(
                    f"the config's transform_config applies {group!r} to the {use['location']} of {name!r}, "
                    "which an NVFP4 layer cannot honour"
                )
