"""One product for several layers' calls. Eager decoding waits for the host, so every step here is counted."""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.dlpack import from_dlpack, to_dlpack

from ..layouts import TILE_ROWS, round_up
from ..modules import NVFP4Linear
from ..product.linear import LINEAR, Linear

# Parting the outputs of several rows takes copies. Eagerly, they cost the host more than joining saves. The compiler
# fuses them with what follows, but beyond this many rows a launch is a small part of a product's time.
MOST_COMPILED_ROWS = 64


class Joined(NamedTuple):
    codes: Tensor
    scales: Tensor
    alpha_bits: Tensor


class Member(NamedTuple):
    """A layer's tensors at the joining."""

    codes: Tensor
    scales: Tensor
    alpha_bits: Tensor
    input_scale: Tensor | None
    bias: Tensor | None
    fingerprint: tuple[int | None, ...]


def fingerprint_of(codes: Tensor, scales: Tensor, alpha: Tensor, input_scale: Tensor | None) -> tuple[int | None, ...]:
    """Assigning to `.data` moves a tensor and keeps its identity. The input scales were compared by value."""
    if input_scale is None:
        return codes.data_ptr(), scales.data_ptr(), alpha.data_ptr()
    version = None if input_scale.is_inference() else input_scale._version
    return codes.data_ptr(), scales.data_ptr(), alpha.data_ptr(), input_scale.data_ptr(), version


def occasion_as_shape(x: Tensor, leads: bool) -> Tensor:
    """`x`'s version, and how many rounds it has begun in this trace. The compiler drops this unused tensor.

    It hides a version from the code that it traces, but not a shape. Nor does it check versions between runs, so the
    count, kept on its own stand-in for `x`, tells the parts that an earlier run left from those of this one.
    """
    rounds = getattr(x, "_nvfp4_rounds", 0) + leads
    if leads and type(x) is not Tensor:
        vars(x)["_nvfp4_rounds"] = rounds
    return x.new_empty(0, 0 if x.is_inference() else x._version, rounds)


class Round:
    """What the layers know of each other. It does not refer to them, so they are freed with no garbage collection."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)
        # Each layer starts on a tile of scales, so that its part of them is a view.
        self.spans = (*(round_up(size, TILE_ROWS) for size in sizes[:-1]), sizes[-1])
        self.starts = (0, *accumulate(self.spans[:-1]))
        # Whether the others took their parts the last time. If not, as in cross-attention, the work would be wasted.
        self.pays = True
        self.release()

    def release(self) -> None:
        self.joined: Joined | None = None
        self.members: tuple[Member, ...] = ()
        self.has_bias = False
        # The first layer's input, its occasion and position, and the parts that are not yet taken.
        self.held: tuple[Tensor, Any, int, dict[int, Tensor | None]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": None, "members": ()}

    def take(self, layer: "SharingLinear", x: Tensor, occasion: Any, position: int, is_eager: bool) -> Tensor | None:
        """The layer's outputs, or None if it must multiply for itself.

        It gets a part only for the first layer's input, on the same `occasion`, and at a later `position` in the code.
        """
        place, held = layer._place, self.held
        if not place:
            if held is not None:
                self.held, self.pays = None, False
            return self._lead(x, occasion, position, is_eager) if self._admits(layer, is_eager) else None
        if held is None:
            return None
        first, its_occasion, its_position, parts = held
        if not (first is x and its_occasion == occasion and its_position < position and self._admits(layer, is_eager)):
            self.held, self.pays = None, False
            return None
        part = parts.pop(place, None)
        if not parts:
            self.held, self.pays = None, True
        return part

    def _admits(self, layer: "SharingLinear", is_eager: bool) -> bool:
        # A hook must run, and may change the input or the weights.
        if not self.members or layer._forward_pre_hooks or layer._forward_hooks:
            return False
        if is_grad_enabled() or _is_any_autocast_enabled():
            return False
        codes, scales, alpha, input_scale, bias, fingerprint = self.members[layer._place]
        buffers = layer._buffers
        if (
            buffers.get("codes") is codes
            and buffers.get("scales") is scales
            and buffers.get("alpha_bits") is alpha
            and buffers.get("input_global_scale_bits") is input_scale
            and layer._parameters.get("bias", layer) is bias
            and (not is_eager or fingerprint == fingerprint_of(codes, scales, alpha, input_scale))
        ):
            return True
        if is_eager:
            self.release()  # or these would be a second copy of weights that have moved
        return False

    def _lead(self, x: Tensor, occasion: Any, position: int, is_eager: bool) -> Tensor | None:
        parts: dict[int, Tensor | None]
        if self.pays and (joined := self.joined) is not None:
            bias = self._joined_bias() if self.has_bias else None
            out = LINEAR(Linear(x, joined[0], joined[1], joined[2], bias, self.members[0].input_scale, True))
            is_plain = is_eager and self.spans == self.sizes
            parts = dict(enumerate(out.unsafe_split_with_sizes(self.sizes, -1) if is_plain else self._parts(out)))
        else:
            parts = dict.fromkeys(range(len(self.sizes)))
        self.held = x, occasion, position, parts
        return parts.pop(0)

    def _joined_bias(self) -> Tensor:
        """At each call: parameters are trained and cast in ways that would not reach a view."""
        pieces = []
        for member, size, span in zip(self.members, self.sizes, self.spans, strict=True):
            if member.bias is None:
                pieces.append(member.codes.new_zeros(span, dtype=torch.bfloat16))  # which widens to the others' type
            else:
                pieces.append(member.bias if size == span else nn.functional.pad(member.bias, (0, span - size)))
        return torch.cat(pieces)

    def _parts(self, out: Tensor) -> list[Tensor]:
        """Contiguous, as a layer's own outputs are."""
        return [out.narrow(-1, start, size).contiguous() for start, size in zip(self.starts, self.sizes, strict=True)]


class SharingLinear(NVFP4Linear):
    """What `share_input` makes of a layer."""

    _round: Round
    _place: int

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Parts go only from call to call within a `forward`, since in inference mode an input has no version.

        Hooks on the parent could mark that span too, but with torch's own route to `forward` they would cost the host
        all that joining saves it.
        """
        x = arguments[0] if len(arguments) == 1 and not keywords else None
        if not is_compiling() and type(x) is Tensor and x.numel() == self.in_features:
            caller = sys._getframe(1)
            is_wrapped = _global_forward_pre_hooks or _global_forward_hooks or "forward" in self.__dict__
            if (code := caller.f_code).co_name == "forward" and not is_wrapped:
                occasion = id(code), None if x.is_inference() else x._version
                if (out := self._round.take(self, x, occasion, caller.f_lasti, True)) is not None:
                    return out
        return super().__call__(*arguments, **keywords)

    def forward(self, x: Any = None, *, input: Tensor | None = None) -> Tensor:
        is_traced = is_dynamo_compiling() and isinstance(x, Tensor) and input is None
        if is_traced and x.numel() <= MOST_COMPILED_ROWS * self.in_features:
            _, version, rounds = occasion_as_shape(x, self._place == 0).shape
            if (out := self._round.take(self, x, (version, rounds), self._place, False)) is not None:
                return out
        return NVFP4Linear.forward(self, x, input=input)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The same memory under storages of their own: savers take tensors of one storage for tied, and drop some."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in () if keep_vars else (prefix + field for field in Joined._fields):
            if type(tensor := destination.get(key)) is Tensor and not tensor.is_meta:
                destination[key] = from_dlpack(to_dlpack(tensor))
