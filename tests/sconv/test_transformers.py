"""A tiny Inkling from Transformers, with its convolutions replaced by this kernel's."""

import copy

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping

from dropin.paths import watching_launches
from dropin.project import NAMESPACE

CONVOLUTIONS = 8


@pytest.fixture(scope="module")
def plain(device):
    transformers = pytest.importorskip("transformers", minversion="5.27.1")
    config = transformers.InklingTextConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, local_layer_ids=[0],
        mlp_layer_types=["dense", "dense"], num_attention_heads=2, num_key_value_heads=1, head_dim=16,
        swa_num_attention_heads=2, swa_num_key_value_heads=2, swa_head_dim=16, sliding_window_size=8, d_rel=4,
        rel_extent=8, pad_token_id=0, eos_token_id=None, logits_mup_width_multiplier=1.0,
        # Large enough that the convolutions decide which tokens follow.
        initializer_range=0.3,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.InklingForCausalLM(config).to(device).eval()


@pytest.fixture
def kernelized(plain, device, pytestconfig):
    namespace = pytestconfig.option.namespace
    repo_id, trusted = f"{namespace or NAMESPACE}/sconv", bool(namespace)
    kind = "rocm" if torch.version.hip else device
    mapping = {
        name: {kind: LayerRepository(repo_id, layer_name=name, version=1, trust_remote_code=trusted)}
        for name in ("causal_conv1d_fn", "causal_conv1d_update")
    }

    def make(mode):
        with use_kernel_mapping(mapping, inherit_mapping=False):
            return kernelize(copy.deepcopy(plain), mode=mode, device=torch.device(device))

    return make


@pytest.fixture
def prompts(device):
    return torch.tensor([[5, 9, 33, 7, 21, 60], [0, 0, 0, 0, 11, 3]], device=device)


@pytest.mark.filterwarnings("ignore:(?s).*No kernel mapping")
def test_generates_the_same_tokens(plain, kernelized, prompts):
    def generate(model):
        options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        launches = []
        with watching_launches(lambda launch: launches.append(launch.name)):
            return model.generate(prompts, attention_mask=prompts != 0, **options), launches

    expected, no_launches = generate(plain)
    result, launches = generate(kernelized(Mode.INFERENCE))

    assert (no_launches, launches) == ([], ["convolve_dense"] * CONVOLUTIONS + ["step"] * 4 * CONVOLUTIONS)
    assert result.sequences.tolist() == expected.sequences.tolist()
    assert expected.sequences[:, prompts.shape[1] :].unique().numel() > 4
    torch.testing.assert_close(result.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:(?s).*No kernel mapping")
def test_trains_with_the_same_gradients(plain, kernelized, prompts):
    def gradients(model):
        loss = model(prompts[:1], labels=prompts[:1], use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    launches = []
    with watching_launches(lambda launch: launches.append(launch.name)):
        result = gradients(kernelized(Mode.TRAINING))

    assert launches.count("differentiate_parameters") == CONVOLUTIONS
    torch.testing.assert_close(result, gradients(plain), atol=1e-4, rtol=1e-4)
