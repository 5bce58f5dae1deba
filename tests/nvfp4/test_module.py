"""NVFP4Linear: checkpoints, quantising a layer, and its own state."""

import pytest
import torch
from torch import nn

from dropin.suites.nvfp4.inputs import random_codes, random_scales

from .checkpoint_tools import distance

DEPTH = 192


@pytest.fixture(scope="module")
def written_by_compressed_tensors(tmp_path_factory):
    """A file that the library quantised and packed, its own layers' outputs for `x`, and its decoded weights."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    model = nn.ModuleDict({"gate": nn.Linear(DEPTH, 70), "up": nn.Linear(DEPTH, 133, bias=False)})
    model["up"].weight.data *= 37
    x = torch.randn(9, DEPTH).bfloat16()
    apply_quantization_config(model, QuantizationConfig(config_groups={"NVFP4": ["Linear"]}))
    for layer in model.values():
        blocks, scheme = layer.weight.data.unflatten(1, (-1, 16)), layer.quantization_scheme.weights
        layer.weight_global_scale.data = scale = generate_gparam(blocks.min(), blocks.max())
        layer.weight_scale.data, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme, scale)
        layer.input_global_scale.data = generate_gparam(x.min().float(), x.max().float())
    outputs = {name: layer(x.float()).detach() for name, layer in model.items()}

    compressor, file = library.ModelCompressor.from_pretrained_model(model), tmp_path_factory.mktemp("model") / "file"
    compressor.compress_model(model)
    save_file(model.state_dict(), file)
    compressor.decompress_model(model)
    return load_file(file), x, outputs, {name: layer.weight.detach().cpu() for name, layer in model.items()}


@pytest.mark.parametrize("name", ["gate", "up"])
def test_weights_of_compressed_tensors(nvfp4, device, written_by_compressed_tensors, name):
    tensors, _, _, weights = written_by_compressed_tensors
    layer = nvfp4.NVFP4Linear.from_checkpoint(tensors, name, weight_only=True).to(device)
    layer.bias = None
    decoded = layer(torch.eye(DEPTH, dtype=torch.bfloat16, device=device)).T.cpu()
    # The library rounds to bfloat16 before it multiplies.
    torch.testing.assert_close(decoded.float(), weights[name].float(), rtol=2**-6, atol=0)


@pytest.mark.parametrize("names", [["gate"], ["up", "gate"]])
def test_outputs_of_compressed_tensors(nvfp4, device, written_by_compressed_tensors, names):
    tensors, x, outputs, _ = written_by_compressed_tensors
    out = nvfp4.NVFP4Linear.from_checkpoint(tensors, *names).to(device)(x.to(device))
    for name, part in zip(names, out.split([outputs[name].shape[1] for name in names], 1), strict=True):
        # Leaving the inputs unquantised would give 0.09.
        assert distance(part, outputs[name]) < 0.01


def modelopt_layer(name, columns, weight_scale=3e-4, input_scale=2e-3):
    tensors = {
        "weight": random_codes(columns, DEPTH),
        "weight_scale": random_scales(columns, DEPTH).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(weight_scale),
        "input_scale": torch.tensor(input_scale),
    }
    return {name + key: tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("weight_only", [False, True])
def test_modelopt_stores_reciprocals(nvfp4, device, weight_only):
    torch.manual_seed(0)
    tensors, x, reference = modelopt_layer("", 130), torch.randn(5, DEPTH).half(), nvfp4.reference
    weights = reference.e2m1_and_ufp8sf_scale_to_float(*list(tensors.values())[:3], is_sf_swizzled_layout=False)
    rounded = reference.e2m1_and_ufp8sf_scale_to_float(*reference.nvfp4_quantize(x, 1 / tensors["input_scale"]), 2e-3)

    out = nvfp4.NVFP4Linear.from_checkpoint(tensors, weight_only=weight_only).to(device)(x.to(device))

    assert distance(out, (x.float() if weight_only else rounded) @ weights.T) < 1e-3


def test_fused_layers_keep_their_own_global_scales(nvfp4, device):
    torch.manual_seed(0)
    tensors = modelopt_layer("q.", 20, 1e-2) | modelopt_layer("k.", 130, 3e-5, 7e-3) | {"k.bias": torch.randn(130)}
    x = torch.randn(3, DEPTH, device=device).bfloat16()

    def output(*names):
        return nvfp4.NVFP4Linear.from_checkpoint(tensors, *names, weight_only=True).to(device)(x)

    torch.testing.assert_close(output("q", "k"), torch.cat([output("q"), output("k")], 1))
    with pytest.raises(ValueError, match=r"share an input scale.*'q': 499.*'k': 142"):
        nvfp4.NVFP4Linear.from_checkpoint(tensors, "q", "k")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q.weight_scale_2": None}, r"no NVFP4 layer 'q'.*q.weight_scale_2"),
        ({"q.weight": torch.zeros(20, DEPTH)}, r"q.weight must be.*float32"),
        ({"q.weight_scale": torch.zeros(128, 12, dtype=torch.uint8)}, r"q.weight_scale.*\[20, 12\], got \[128, 12\]"),
        ({"q.input_scale": torch.ones(2)}, r"q.input_scale.*one element.*\[2\]"),
        ({"q.bias": torch.ones(2)}, r"q.bias.*\[20\], got \[2\]"),
        ({"q.pre_quant_scale": torch.ones(DEPTH)}, "q.pre_quant_scale"),
        ({"q.weight_g_idx": torch.arange(DEPTH)}, "q.weight_g_idx"),
        ({"q.input_scale": torch.zeros(())}, "q.input_scale must be positive and finite, got 0.0"),
    ],
)
def test_bad_checkpoints(nvfp4, changes, message):
    tensors = {key: value for key, value in (modelopt_layer("q.", 20) | changes).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        nvfp4.NVFP4Linear.from_checkpoint(tensors, "q")


@pytest.fixture
def dense(device):
    torch.manual_seed(0)
    return nn.Linear(DEPTH, 40, device=device), torch.randn(2, 3, DEPTH, device=device).half()


@pytest.mark.parametrize(("input_global_scale", "least", "most"), [(None, 0.07, 0.11), (600.0, 0.11, 0.16)])
def test_a_quantised_layer_stays_near(nvfp4, dense, input_global_scale, least, most):
    linear, x = dense
    out = nvfp4.NVFP4Linear.from_linear(linear, input_global_scale)(x)
    assert least < distance(out, linear(x.float()).cpu()) < most


def test_autocast_chooses_the_precision(nvfp4, dense, device):
    linear, x = dense
    layer = nvfp4.NVFP4Linear.from_linear(linear)
    with torch.autocast(device, torch.float16):
        out = layer(x.float())
    assert torch.equal(out, layer(x))


@pytest.mark.parametrize("trainable", [False, True])
def test_a_bias_stays_frozen_or_trainable(nvfp4, dense, trainable):
    assert nvfp4.NVFP4Linear.from_linear(dense[0].requires_grad_(trainable)).bias.requires_grad == trainable


def test_a_layer_of_zeros(nvfp4, dense):
    linear, x = dense
    linear.weight.data.zero_()
    assert torch.equal(nvfp4.NVFP4Linear.from_linear(linear)(x), linear.bias.half().expand(2, 3, 40))


def test_state_survives_casts_and_saving(nvfp4, dense, device, tmp_path):
    linear, x = dense
    layer = nvfp4.NVFP4Linear.from_linear(linear.half(), 612.345)
    expected = layer(x)
    torch.save(layer.half().state_dict(), tmp_path / "layer")
    loaded = nvfp4.NVFP4Linear(DEPTH, 40, quantize_input=True, device=device)
    loaded.load_state_dict(torch.load(tmp_path / "layer"))
    assert torch.equal(layer(x), expected) and torch.equal(loaded(x), expected)


def test_stored_state_keeps_its_meaning(nvfp4, device):
    """Users' files hold these names and bytes."""
    scales = torch.zeros(128, 4, dtype=torch.uint8)
    scales[0, 0], scales[4, 0] = 0x38, 0x40
    layer = nvfp4.NVFP4Linear(16, 2, quantize_input=True, device=device)
    layer.load_state_dict(
        {
            "codes": torch.tensor([[0x72] + [0] * 7, [0x9C] + [0] * 7], dtype=torch.uint8),
            "scales": scales,
            "alpha_bits": torch.tensor([0x3F000000, 0x3E800000], dtype=torch.int32),
            "input_global_scale_bits": torch.tensor([0x40000000], dtype=torch.int32),
            "bias": torch.tensor([100.0, 200.0]),
        }
    )
    x = torch.tensor([6, 2.1, *[0] * 14], dtype=torch.float16, device=device)
    assert layer(x).tolist() == [100 + 6 * 1 + 2 * 6, 200 - 6 * 2 - 2 * 0.5]


@pytest.mark.slow
def test_a_layer_compiles(nvfp4, dense, compile_whole):
    linear, x = dense
    layer = nvfp4.NVFP4Linear.from_linear(linear, 600.0)
    compiled = compile_whole(layer, dynamic=True)
    with torch.no_grad():
        for rows in (x, x.repeat(2, 2, 1)):
            assert torch.equal(compiled(rows), layer(rows))


def test_the_input_has_two_names(nvfp4, device):
    layer = nvfp4.NVFP4Linear.from_linear(torch.nn.Linear(32, 8, device=device))
    x = torch.randn(2, 32, device=device).bfloat16()
    assert torch.equal(layer(input=x), layer(x)) and torch.equal(layer(x=x), layer(x))
    with pytest.raises(TypeError, match="x and input"):
        layer(x, input=x)


def test_a_float64_layer_gives_a_float32_one(nvfp4, device):
    linear = torch.nn.Linear(32, 8, device=device)
    expected = nvfp4.NVFP4Linear.from_linear(linear).state_dict()
    layer = nvfp4.NVFP4Linear.from_linear(linear.double())
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)
    assert layer.weight.dtype == torch.float32


@pytest.mark.parametrize("flag", ["bias", "quantize_input"])
def test_a_flag_of_many_elements_is_refused(nvfp4, flag):
    with pytest.raises(TypeError, match=f"{flag} must be True or False"):
        nvfp4.NVFP4Linear(16, 4, **{flag: torch.ones(2)})
