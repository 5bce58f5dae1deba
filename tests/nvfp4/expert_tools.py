"""Checkpoints of experts, and what they should compute, in plain torch and with nothing from the kernel."""

import torch
from torch.nn import functional

NAME = "model.layers.3.mlp.experts"
EXPERTS, HIDDEN, INNER = 3, 64, 32
QWEN, MIXTRAL, UNGATED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), (None, "up_proj", "down_proj")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def checkpoint(writer="modelopt", names=QWEN, experts=EXPERTS, hidden=HIDDEN, inner=INNER):
    """The gate's alpha is ten times up's or a tenth of it, and all of expert 1's block scales are below 2^-6."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for expert in range(experts):
        least, most, size = (1, 8, 0.5) if expert == 1 else (0x30, 0x48, 0.003)
        ratios = (10, 1, 3) if expert % 2 else (1, 10, 3)
        for name, ratio, (rows, depth) in zip(names, ratios, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True):
            codes = torch.randint(256, (rows, depth // 2), generator=generator, dtype=torch.uint8)
            scales = torch.randint(least, most, (rows, depth // 16), generator=generator, dtype=torch.uint8)
            alpha = size * ratio * (1 + torch.rand((), generator=generator) / 100)
            layer = {"weight": codes, "weight_scale_2": alpha, "input_scale": torch.tensor(0.02)}
            if writer == "compressed-tensors":
                layer = {"weight_packed": codes, "weight_global_scale": 1 / alpha[None]}
                layer["input_global_scale"] = torch.tensor([50.0])
            layer["weight_scale"] = scales.view(torch.float8_e4m3fn)
            if name:
                tensors |= {f"{NAME}.{expert}.{name}.{key}": tensor for key, tensor in layer.items()}
    return tensors


def stacked(tensors, experts=range(EXPERTS)):
    """ModelOpt's tensors in Llama 4's form, but with an alpha for each projection of each expert."""
    result = {}
    for stack, names in (("gate_up_proj", QWEN[:2]), ("down_proj", QWEN[2:])):
        for suffix, key in (("", "weight"), ("_weight_scale", "weight_scale"), ("_weight_scale_2", "weight_scale_2")):
            parts = [[tensors[f"{NAME}.{expert}.{name}.{key}"] for name in names] for expert in experts]
            joined = [torch.stack(each) if key == "weight_scale_2" else torch.cat(each).T for each in parts]
            result[f"{NAME}.{stack}{suffix}"] = torch.stack(joined)
    return result


def decode(codes, scales, alpha):
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    return values * scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, -1) * alpha.double()


def weights_in(tensors, names=QWEN, experts=range(EXPERTS), prefix=f"{NAME}."):
    """Each expert's gate, up and down in float64, by its id."""

    def weight(layer):
        scales = tensors[f"{layer}.weight_scale"]
        if f"{layer}.weight_packed" in tensors:
            return decode(tensors[f"{layer}.weight_packed"], scales, 1 / tensors[f"{layer}.weight_global_scale"])
        return decode(tensors[f"{layer}.weight"], scales, tensors[f"{layer}.weight_scale_2"])

    return {expert: [each and weight(f"{prefix}{expert}.{each}") for each in names] for expert in experts}


def routed(device, hidden=HIDDEN):
    """Each of the first three tokens meets one expert alone, so that no expert's error hides behind another's size."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.tensor([[0, -1], [1, 1], [7, 2], [2, 0]])
    x, weights = torch.randn(len(ids), hidden, generator=generator), torch.rand(ids.shape, generator=generator) + 0.5
    return x.to(device, torch.bfloat16), ids.to(device), weights.to(device)


def mixture(weights, x, ids, factors, activation=functional.silu, limit=torch.inf, dtype=torch.float64):
    x, out = x.cpu().double(), torch.zeros(x.shape, dtype=torch.float64)
    for token, routes in enumerate(zip(ids.tolist(), factors.tolist(), strict=True)):
        for expert, factor in zip(*routes, strict=True):
            if expert in weights:
                gate, up, down = weights[expert]
                inner = (up @ x[token]).clamp(-limit, limit)
                inner = activation(inner) if gate is None else activation((gate @ x[token]).clamp(max=limit)) * inner
                out[token] += factor * (down @ inner.to(dtype).double()).to(dtype).double()
    return out.to(dtype).double()


def assert_computes(experts, weights, inputs, **options):
    """Each token may err by twice what the permitted roundings cost it, and one more of its largest output."""
    exact, out = mixture(weights, *inputs, **options), experts(*inputs)
    assert out.dtype == inputs[0].dtype and exact.any()
    rounding = (mixture(weights, *inputs, **options, dtype=out.dtype) - exact).abs().amax(1)
    allowed = 2 * rounding + torch.finfo(out.dtype).eps * exact.abs().amax(1)
    errors = (out.cpu().double() - exact).abs().amax(1)
    assert (errors <= allowed).all(), f"{errors} exceed {allowed}"


def assert_same(actual, expected):
    assert repr(actual) == repr(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)
