"""Quantise a language model's linear layers to NVFP4, and print its perplexity before and after.

It needs `transformers`, and a model that is already downloaded:

    hf download HuggingFaceTB/SmolLM2-135M-Instruct --exclude "*/*"
    PYTHONPATH=tools python examples/quantize_language_model.py

The default text is the Python Language Reference, by the Python Software Foundation, as `pydoc` ships it.
Without a GPU, pass `--reference`: the kernels would take hours in Triton's interpreter.
"""

import argparse
import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

import torch
from torch import Tensor, nn
from tqdm import tqdm

from dropin.loading import choose_device, load, local_builds


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """All but the output head, which NVFP4 checkpoints also leave in 16 bits."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    return {name: layer for name, layer in layers.items() if layer is not model.get_output_embeddings()}


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    losses = [model(tokens, labels=tokens).loss.item() for tokens in tqdm(windows[:, None], unit="window", leave=False)]
    return math.exp(sum(losses) / len(losses))


@torch.no_grad()
def calibrate(model: nn.Module, windows: Tensor) -> dict[str, Tensor]:
    """Each layer's input global scale, from the largest input that it sees."""
    names, scales = {layer: name for name, layer in linear_layers(model).items()}, {}

    def observe(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        scales[names[layer]] = 2688 / inputs[0].abs().max().float()

    hooks = [layer.register_forward_pre_hook(observe) for layer in names]
    model(windows)
    for hook in hooks:
        hook.remove()
    return scales


class ReferenceLinear(nn.Module):
    """What `NVFP4Linear.from_linear` computes, in plain torch."""

    def __init__(self, reference: ModuleType, linear: nn.Linear, input_scale: Tensor | None) -> None:
        super().__init__()
        weight = linear.weight.detach()
        weight_scale = 2688 / weight.abs().max().float()
        alpha = 1 / (weight_scale if input_scale is None else weight_scale * input_scale)
        self.operands = (*reference.nvfp4_quantize(weight, weight_scale), alpha, linear.bias, input_scale)
        self.multiply = reference.linear_fp4

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, *self.operands)


def quantized(model: nn.Module, make_layer: Callable[..., nn.Module], input_scales: Mapping[str, Tensor]) -> nn.Module:
    model = copy.deepcopy(model)
    for name, layer in tqdm(linear_layers(model).items(), unit="layer", leave=False):
        model.set_submodule(name, make_layer(layer, input_scales.get(name)))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=8, help="how many are scored; one more calibrates")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a window")
    parser.add_argument("--reference", action="store_true", help="use the kernels' twins in plain torch")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())

    device = choose_device()
    with local_builds():
        from transformers import AutoModelForCausalLM, AutoTokenizer  # after the Hub is switched off

        tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
        wanted = (options.windows + 1) * options.length
        if len(tokens) < wanted:
            parser.error(f"--text has {len(tokens)} tokens, and {wanted} are needed")
        windows = torch.tensor(tokens[:wanted], device=device).view(-1, options.length)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
        scored, input_scales, nvfp4 = windows[:-1], calibrate(model, windows[-1:]), load("nvfp4")
        make_layer = partial(ReferenceLinear, nvfp4.reference) if options.reference else nvfp4.NVFP4Linear.from_linear
        print(f"bfloat16                  {perplexity(model, scored):.2f}")
        print(f"NVFP4 weights             {perplexity(quantized(model, make_layer, {}), scored):.2f}")
        print(f"NVFP4 weights and inputs  {perplexity(quantized(model, make_layer, input_scales), scored):.2f}")


if __name__ == "__main__":
    main()
