"""A mixture of experts with NVFP4 weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from .. import checkpoints
from .._runtime import check_integer, checked_flag
from ..checkpoints import Expert, Stack
from ..layouts import BLOCK, SfLayout, scale_shape
from ..modules import keeping_bits
from ..operands import check_depth
from .filling import Given, PlainWeights, checked_expert, with_progress
from .op import EXPERTS, Experts, check_activation

_BUFFERS = ("up_codes", "up_scales", "up_alpha_bits", "down_codes", "down_scales", "down_alpha_bits")


class NVFP4Experts(nn.Module):
    """The experts of one layer, called as `experts(x, topk_ids, topk_weights)`; see `experts_fp4`.

    Make one with `from_checkpoint` or `from_weights`. The constructor makes zeros, for `load_state_dict` or
    `set_expert`. `num_experts` counts the whole layer's, of which only those in `shard` are held. Ids stay global.
    """

    up_codes: Tensor
    up_scales: Tensor
    up_alpha_bits: Tensor
    down_codes: Tensor
    down_scales: Tensor
    down_alpha_bits: Tensor

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        gated: bool = True,
        activation: str = "silu",
        limit: float | None = None,
        shard: range | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_integer("num_experts", num_experts, 1)
        for name, size in (("hidden_size", hidden_size), ("intermediate_size", intermediate_size)):
            check_integer(name, size, BLOCK)
            check_depth(name, size)
        check_activation(activation, limit)
        self.num_experts, self.hidden_size = int(num_experts), int(hidden_size)
        self.intermediate_size, self.gated = int(intermediate_size), checked_flag("gated", gated)
        self.activation, self.limit = activation, None if limit is None else float(limit)
        self.shard = checkpoints.checked_shard(shard, num_experts)
        self._register_stack("up", 1 + self.gated, self.intermediate_size, self.hidden_size, device)
        self._register_stack("down", 1, self.hidden_size, self.intermediate_size, device)

    def _register_stack(self, name: str, parts: int, rows: int, depth: int, device: torch.device | str | None) -> None:
        held, tiles = len(self.shard), scale_shape(parts * rows, depth // BLOCK, SfLayout.layout_128x4)
        codes = torch.zeros(held, parts * rows, depth // 2, dtype=torch.uint8, device=device)
        self.register_buffer(f"{name}_codes", codes)
        self.register_buffer(f"{name}_scales", codes.new_zeros(held, *tiles))
        # Float32 kept as integers, which `model.half()` leaves alone.
        self.register_buffer(f"{name}_alpha_bits", codes.new_ones(held, parts, dtype=torch.float32).view(torch.int32))

    @classmethod
    def from_checkpoint(
        cls,
        tensors: checkpoints.Checkpoint,
        name: str = "",
        activation: str = "silu",
        limit: float | None = None,
        shard: range | None = None,
        *,
        device: torch.device | str | None = None,
        num_experts: int | None = None,
    ) -> "NVFP4Experts":
        """Load experts that ModelOpt or compressed-tensors wrote. Inputs stay in 16 bits, so their scales are unused.

        Args:
            tensors: the path of a safetensors file, an index of shards or their folder; a `safe_open` handle; or a
                mapping of tensors.
            name: what precedes the experts' numbers, such as "model.layers.3.mlp.experts".
            shard: load only these, which are all that the checkpoint need hold.
            device: where to put them, an expert at a time. By default the tensors' own, which for a path is the CPU.
            num_experts: the whole layer's count, for a checkpoint that may not show it.
        """
        stored = checkpoints.find_experts(tensors, name, shard, num_experts)
        sizes = stored.count, stored.hidden, stored.inner, stored.gated
        experts = cls(*sizes, activation, limit, stored.shard, stored.device if device is None else device)
        experts._fill(stored.read, f"Loading {name or 'experts'}")
        for index in checkpoints.unsound_experts(*experts._stacks()):
            stored.read(experts.shard[index], checks_values=True)
        return experts

    @classmethod
    def from_weights(
        cls,
        gate: Tensor | Sequence[Tensor] | None,
        up: Tensor | Sequence[Tensor],
        down: Tensor | Sequence[Tensor],
        activation: str = "silu",
        limit: float | None = None,
        shard: range | None = None,
        *,
        device: torch.device | str | None = None,
        num_experts: int | None = None,
    ) -> "NVFP4Experts":
        """Quantise finite weights, giving each projection of each expert its own global scale.

        Args:
            gate, up, down: [E, I, H], [E, I, H] and [E, H, I], or sequences of such matrices.
            device: the GPU to quantise them on, an expert at a time. By default their own.
            num_experts: the whole layer's count, if the weights are only those of `shard`.
        """
        weights = PlainWeights(gate, up, down, shard, num_experts, device)
        sizes = weights.count, weights.hidden, weights.inner, gate is not None
        experts = cls(*sizes, activation, limit, weights.shard, weights.device)
        experts._fill(weights.quantize, "Quantising experts")
        return experts

    def to_checkpoint(
        self,
        name: str = "",
        *,
        projections: Sequence[str] = checkpoints.PROJECTIONS,
        device: torch.device | str | None = None,
    ) -> dict[str, Tensor]:
        """Copies on `device` of the held experts' tensors, under `name`, as compressed-tensors stores them.

        `projections` names the gate, up and down: Mixtral's are ("w1", "w3", "w2").
        """
        held = ((expert, self.get_expert(expert)) for expert in self.shard)
        return checkpoints.export_experts(held, name, projections, device)

    def get_expert(self, id: int) -> Expert:
        """`(gate, up, down)`, as `set_expert` takes them, with scales as bytes. They may share this layer's memory."""
        index = self._index(id)
        up, down = (stack.read(index) for stack in self._stacks())
        return Expert(up[0] if self.gated else None, up[-1], down[0])

    def set_expert(self, id: int, gate: Given | None, up: Given, down: Given) -> None:
        """Replace an expert in place. Each projection is `(codes [N, K / 2], linear scales [N, K / 16], alpha)`."""
        index = self._index(id)
        if self.up_codes.is_meta:
            raise ValueError("these experts are on the meta device, so they hold no values: call to_empty first")
        self._write(index, checked_expert(gate, up, down, self.hidden_size, self.intermediate_size, self.gated))

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if _is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # Reading the six as attributes would take a tenth of the call's time.
        held = self._buffers
        try:
            up = held["up_codes"], held["up_scales"], held["up_alpha_bits"]
            down = held["down_codes"], held["down_scales"], held["down_alpha_bits"]
        except KeyError:  # a parametrization or sharding has moved one
            up = self.up_codes, self.up_scales, self.up_alpha_bits
            down = self.down_codes, self.down_scales, self.down_alpha_bits
        activation, limit, first, total = self.activation, self.limit, self.shard.start, self.num_experts
        return EXPERTS(Experts(x, topk_ids, topk_weights, *up, *down, activation, limit, first, total, True))

    def _index(self, id: int) -> int:
        check_integer("id", id)
        if id not in self.shard:
            raise ValueError(f"id must be in {self.shard}, got {id}")
        return id - self.shard.start

    def _stacks(self) -> tuple[Stack, Stack]:
        up = Stack(self.up_codes, self.up_scales, self.up_alpha_bits.view(torch.float32))
        return up, Stack(self.down_codes, self.down_scales, self.down_alpha_bits.view(torch.float32))

    def _write(self, index: int, expert: Expert) -> None:
        up, down = self._stacks()
        up.write(index, *filter(None, expert[:2]))
        down.write(index, expert.down)

    def _fill(self, read: Callable[[int], Expert], description: str) -> None:
        if not self.up_codes.is_meta:
            for index, expert in enumerate(with_progress(self.shard, description)):
                self._write(index, read(expert))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NVFP4Experts":
        return super()._apply(keeping_bits(fn), recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        try:
            checkpoints.check_experts_state(state_dict, prefix, _BUFFERS)
        except ValueError as error:
            arguments[-1].append(str(error))  # torch's list of errors, which it raises together
            return
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        names = ["num_experts", "hidden_size", "intermediate_size", "gated", "activation"]
        names += ["limit"] * (self.limit is not None) + ["shard"] * (len(self.shard) < self.num_experts)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


checkpoints.accept_other_builds(NVFP4Experts)
