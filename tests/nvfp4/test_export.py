"""What a layer is saved as for other readers."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from .checkpoint_tools import quantized


@pytest.mark.parametrize("input_scale", [None, 613.7])
def test_a_layer_comes_back_from_its_checkpoint(nvfp4, device, input_scale):
    layer = nvfp4.NVFP4Linear.from_linear(nn.Linear(48, 20, device=device), input_scale)
    tensors = layer.to_checkpoint("up")
    assert tensors["up.weight_scale"].shape == (20, 3) and ("up.input_global_scale" in tensors) == bool(input_scale)
    loaded = nvfp4.NVFP4Linear.from_checkpoint(tensors, "up")
    torch.testing.assert_close(loaded.state_dict(), layer.state_dict(), rtol=0, atol=0)


def test_every_alpha_that_a_global_scale_gives_is_found_again(nvfp4, device):
    scales = torch.randn(300, 2, 1, generator=torch.Generator().manual_seed(0)).mul(4).exp().to(device)
    for weight_scale, input_scale in scales:
        alpha = 1 / (weight_scale * input_scale)
        found, result = nvfp4.checkpoints.nearest_storable(alpha, input_scale)
        assert result == alpha == 1 / (found * input_scale)


def test_any_other_alpha_moves_by_two_last_places_at_most(nvfp4, device):
    pairs = torch.randn(300, 2, 1, generator=torch.Generator().manual_seed(1)).mul(4).exp().to(device)
    moved = torch.cat([nvfp4.checkpoints.nearest_storable(*pair)[1] for pair in pairs])
    assert (moved.view(torch.int32) - pairs[:, 0, 0].view(torch.int32)).abs().max() in (1, 2)


def test_a_fused_layer_has_no_one_global_scale(nvfp4):
    tensors = quantized(nvfp4, 16, 32, "q")[0] | quantized(nvfp4, 20, 32, "k")[0]
    with pytest.raises(ValueError, match="qk has 2 global scales"):
        nvfp4.NVFP4Linear.from_checkpoint(tensors, "q", "k").to_checkpoint("qk")


@pytest.mark.parametrize("first_device", ["meta", "cpu"])
def test_accelerate_fills_an_empty_model(nvfp4, tmp_path, first_device):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nvfp4.NVFP4Linear.from_checkpoint(quantized(nvfp4, 8, 32)[0], "q"))
    save_file(save_pretrained(model), tmp_path / "model.safetensors", {"format": "pt"})
    empty = nn.Sequential(nvfp4.NVFP4Linear(32, 8, False, True, first_device))
    accelerate.load_checkpoint_in_model(empty, str(tmp_path / "model.safetensors"), {"": "cpu"})
    torch.testing.assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)


def save_pretrained(model):
    return model.state_dict()


def test_a_saved_model_does_not_pass_for_one_of_plain_layers(nvfp4, device):
    model = nn.Sequential(nvfp4.NVFP4Linear.from_linear(nn.Linear(32, 8, device=device)))
    state, saved = model.state_dict(), save_pretrained(model)
    assert set(state) == {"0.codes", "0.scales", "0.alpha_bits", "0.bias"}
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        nn.Sequential(nn.Linear(32, 8)).load_state_dict(saved, strict=False)
    for each in (state, saved):
        empty = nn.Sequential(nvfp4.NVFP4Linear(32, 8, device=device))
        empty.load_state_dict(each)
        assert torch.equal(empty[0].codes, model[0].codes)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"0\.weight"'):
        model.load_state_dict(state | {"0.weight": torch.zeros(8, 32)})
