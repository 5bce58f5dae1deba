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

    def make(mode, model=plain):
        with use_kernel_mapping(mapping, inherit_mapping=False):
            return kernelize(copy.deepcopy(model), mode=mode, device=torch.device(device))

    return make


@pytest.fixture
def prompts(device):
    return torch.tensor([[5, 9, 33, 7, 21, 60], [0, 0, 0, 0, 11, 3]], device=device)


@pytest.mark.filterwarnings("ignore:(?s).*No kernel mapping")
@pytest.mark.slow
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


@pytest.fixture(scope="module")
def mixer(device):
    """LFM2's convolution layer, which passes on its model's keywords. Inkling's are given none."""
    pytest.importorskip("transformers", minversion="5.27.1")
    from transformers.models.lfm2.modeling_lfm2 import Lfm2Config, Lfm2ShortConv

    torch.manual_seed(0)
    config = Lfm2Config(hidden_size=16, num_attention_heads=2, num_hidden_layers=1, layer_types=["conv"])
    return Lfm2ShortConv(config, layer_idx=0).to(device)


@pytest.mark.filterwarnings("ignore:(?s).*No kernel mapping")
@pytest.mark.parametrize("option", ["return_seq_idx", "return_flash_attn_kwargs"])
def test_a_collators_packed_sequences_stay_apart(mixer, kernelized, device, option):
    from transformers import DataCollatorWithFlattening

    lengths = [5, 1, 3]
    batch = DataCollatorWithFlattening(**{option: True})([{"input_ids": [1] * length} for length in lengths])
    keywords = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    x = torch.randn(1, sum(lengths), 16, device=device, requires_grad=True)
    ours = kernelized(Mode.TRAINING, mixer)

    y, expected = ours(x, **keywords), torch.cat([mixer(piece) for piece in x.split(lengths, 1)], 1)

    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)
    gradients = torch.autograd.grad(y, [x, *ours.parameters()], x)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected, [x, *mixer.parameters()], x), atol=1e-4, rtol=1e-4
    )


@pytest.mark.filterwarnings("ignore:(?s).*No kernel mapping")
def test_lengths_leave_out_the_columns_that_a_cache_puts_in_front(mixer, kernelized, device):
    from transformers import DynamicCache

    x, ours, cache = (
        torch.randn(2, 9, 16, device=device),
        kernelized(Mode.INFERENCE, mixer),
        DynamicCache(config=mixer.config),
    )
    with torch.no_grad():
        pieces = [
            ours(piece, cache=cache, cu_seq_lens_q=torch.arange(3, device=device) * piece.shape[1])
            for piece in x.split([2, 7], 1)
        ]
        torch.testing.assert_close(torch.cat(pieces, 1), mixer(x), atol=1e-4, rtol=1e-4)


def test_transformers_other_keywords_change_nothing(sconv, device):
    transformers = pytest.importorskip("transformers", minversion="5.27.1")
    names = {*transformers.utils.TransformersKwargs.__annotations__, "use_cache", "cache_position", "attention_mask"}
    x, weight = torch.randn(1, 8, 5, device=device), torch.randn(8, 4, device=device)
    keywords = dict.fromkeys(names, torch.arange(5)) | dict.fromkeys(("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"))
    assert torch.equal(sconv.causal_conv1d_fn(x, weight, **keywords), sconv.causal_conv1d_fn(x, weight))
