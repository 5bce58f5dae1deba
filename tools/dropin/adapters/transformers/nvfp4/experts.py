"""Which of a model's modules hold stacked experts, and whether `NVFP4Experts` computes what they do."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from .schemes import NUMBERS

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
}
_LIMITS = ("limit", "swiglu_limit")


class Form(NamedTuple):
    """The arguments of `NVFP4Experts`."""

    num_experts: int
    hidden_size: int
    intermediate_size: int
    gated: bool
    activation: str
    limit: float | None


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Experts that are each an `nn.Linear` are not among them."""

    def stacks_experts(module: nn.Module) -> bool:
        kind = type(module).__name__
        is_named_so = hasattr(module, "has_gate") or ("Expert" in kind and "Norm" not in kind)
        return is_named_so and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))

    return {name: module for name, module in model.named_modules() if stacks_experts(module)}


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def projections(experts: Any) -> tuple[Tensor | None, Tensor, Tensor]:
    """Gate, up and down, as views [E, N, K]."""
    first, down = (getattr(experts, name).detach() for name in weight_names(experts))
    if experts.is_transposed:
        first, down = first.mT, down.mT
    gate, up = first.chunk(2, dim=1) if experts.has_gate else (None, first)
    return gate, up, down


def form_of(experts: Any) -> Form | str:
    """Or why there is none.

    Transformers' decorator may swap a class's forward for a general one. So its flags, the two weights and the gate
    say all that such a class computes.
    """
    kind = type(experts).__name__
    if getattr(type(experts).forward, "__globals__", None) is not vars(moe):
        return f"{kind} has a forward of its own"
    if experts.has_post_expert_norm:
        return f"{kind} normalises each expert's output"
    if others := sorted(experts.state_dict().keys() - set(weight_names(experts))):
        return f"{kind} also has {' and '.join(others)}"
    down = projections(experts)[2]
    count, hidden, inner = down.shape
    if hidden % NUMBERS["group_size"] or inner % NUMBERS["group_size"]:
        return f"their sizes, {hidden} and {inner}, are not both multiples of {NUMBERS['group_size']}"
    if down.dtype not in (torch.bfloat16, torch.float16):
        return f"NVFP4 experts need a dtype of bfloat16 or float16, got {down.dtype}"
    if (ending := _activation_and_limit(experts)) is None:
        return f"the activation of {kind} is none of {', '.join(_ACTIVATIONS)}, with or without a limit before it"
    return Form(count, hidden, inner, experts.has_gate, *ending)


def _activation_and_limit(experts: Any) -> tuple[str, float | None] | None:
    """Found by trial, since classes with the same attributes clamp before or after the activation, or add 1 to up."""
    sizes = torch.logspace(-3, 17, 41, base=2, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    actual = experts._apply_gate(torch.cat([gate, up], dim=1)) if experts.has_gate else experts.act_fn(gate.clone())
    stated = (getattr(experts, name, None) for name in _LIMITS if experts.has_gate)
    for limit in (None, *(float(each) for each in stated if isinstance(each, (int, float)) and each > 0)):
        capped, clamped = (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))
        factor = clamped if experts.has_gate else 1
        for activation, function in _ACTIVATIONS.items():
            if torch.allclose(actual / factor, function(capped), rtol=1e-5, atol=1e-6):
                return activation, limit
    return None
