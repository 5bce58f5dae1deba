"""vLLM's own MoE layer loads, arranges and runs its experts with our kernel, where that should be chosen."""

import pytest
import torch
from vllm import envs
from vllm.config import KernelConfig, LoadConfig, LoRAConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, expert_map_manager
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic
from vllm.model_executor.model_loader.reload import direct, layerwise
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from ..nvfp4_experts import HIDDEN, Mixture, routed
from .quantization import METHODS

OURS, MARLIN = "DropinNvFp4Experts", "MarlinExperts"
BOTH = ["modelopt", "compressed-tensors"]
IDS = [[0, 3], [2, 1], [3, -1]]


@pytest.fixture(autouse=True)
def _in_a_worker(one_rank):
    torch.manual_seed(0)
    init_workspace_manager(torch.device("cpu"))
    yield
    reset_workspace_manager()


@pytest.fixture
def as_rank(monkeypatch):
    """Sets fields of the layers' parallel configuration."""

    def as_rank(**fields):
        config = FusedMoEParallelConfig.make_no_parallel()
        for name, value in fields.items():
            setattr(config, name, value)
        monkeypatch.setattr(FusedMoEParallelConfig, "make", lambda **_: config)

    return as_rank


def made(method="modelopt", config=None, top_k=2, inner=32, params_dtype=torch.bfloat16, **options):
    with set_current_vllm_config(config or VllmConfig()):
        options |= {"params_dtype": params_dtype, "quant_config": METHODS[method](), "prefix": "mlp.experts"}
        return FusedMoEFactory(4, top_k, HIDDEN, inner, **options)


def load(layer, method, mixture):
    tensors = ((f"{index}.{projection}.{key}", tensor) for index, projection, key, tensor in mixture.tensors(method))
    list(layer.load_weights(tensors))


def process(layer):
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)


def loaded(method, mixture, **options):
    layer = made(method, inner=mixture.inner, **options)
    layerwise.record_metadata_for_reloading(layer)
    load(layer, method, mixture)
    direct.record_checkpoint_layout(layer)
    process(layer)
    return layer


def mixed(layer, x, ids, weights):
    return layer.routed_experts.forward_modular(x, weights, ids)


@pytest.mark.parametrize("method", METHODS)
def test_gate_and_up_keep_their_own_scales_and_weights_are_held_once(method):
    mixture, call = Mixture(), routed(IDS, torch.half)
    layer = loaded(method, mixture, params_dtype=torch.half)
    mixture.assert_gives(mixed(layer, *call), *call)
    experts = layer.routed_experts
    codes = {tensor.data_ptr(): tensor.numel() for name, tensor in layer.state_dict().items() if "scale" not in name}
    assert sum(codes.values()) == 4 * (3 * 32 * HIDDEN // 2 + 3)
    # vLLM's warm-up of DeepGEMM asks every layer.
    assert experts.quant_method.get_fused_moe_quant_config(experts).use_nvfp4_w4a16


def test_the_whole_layer_routes_and_scales_once():
    mixture, x, logits = Mixture(), routed(IDS)[0], torch.randn(3, 4)
    config, grouping = VllmConfig(), {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
    layer = loaded("modelopt", mixture, config=config, renormalize=False, routed_scaling_factor=2.5, **grouping)
    with set_forward_context(None, config):
        out = layer(x, logits)
    weights, ids = logits.softmax(-1).topk(2)
    mixture.assert_gives(out, x, ids, 2.5 * weights)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"swiglu_limit": 0.5}, {"limit": 0.5}),
        ({"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
        ({"top_k": 1, "apply_router_weight_on_input": True}, {"on_input": True}),
    ],
)
def test_an_option_is_honoured(options, expected):
    mixture, call = Mixture(), routed([[1], [3]])
    mixture.assert_gives(mixed(loaded("modelopt", mixture, **options), *call), *call, **expected)


@pytest.mark.parametrize("method", BOTH)
def test_ungated_experts(method):
    mixture, call = Mixture(is_gated=False), routed(IDS)
    layer = loaded(method, mixture, activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None))
    mixture.assert_gives(mixed(layer, *call), *call, activation="relu2")


def test_a_scale_that_is_loaded_only_for_the_gate_serves_up_too():
    mixture, call, layer = Mixture(), routed(IDS), made()
    for expert in mixture.experts:
        expert["up_proj"] = expert["up_proj"]._replace(factor=expert["gate_proj"].factor)
    tensors = ((".".join(map(str, name)), tensor) for *name, tensor in mixture.tensors("modelopt"))
    list(layer.load_weights(pair for pair in tensors if "up_proj.weight_scale_2" not in pair[0]))
    process(layer)
    mixture.assert_gives(mixed(layer, *call), *call)


@pytest.mark.parametrize("method", BOTH)
def test_a_tensor_parallel_rank(as_rank, method):
    as_rank(tp_size=2, tp_rank=1)
    mixture, call = Mixture(inner=96), routed(IDS)
    mixture.assert_gives(mixed(loaded(method, mixture), *call), *call, columns=slice(48, 96))


@pytest.mark.parametrize(
    ("placement", "rank", "held"), [("linear", 0, [0, 1]), ("linear", 1, [2, 3]), ("round_robin", 1, [1, 3])]
)
def test_an_expert_parallel_rank(as_rank, placement, rank, held):
    as_rank(ep_size=2, ep_rank=rank, use_ep=True)
    mixture, (x, ids, weights) = Mixture(), routed(IDS)
    config = VllmConfig(parallel_config=ParallelConfig(expert_placement_strategy=placement))
    layer = loaded("modelopt", mixture, config=config, use_grouped_topk=True, num_expert_group=2, topk_group=1)
    mixture.assert_gives(mixed(layer, x, ids, weights), x, ids.where(torch.isin(ids, torch.tensor(held)), -1), weights)


def test_a_fused_shared_expert(monkeypatch):
    monkeypatch.setattr(expert_map_manager, "init_aiter_topK_meta_data", lambda **_: None)  # it allocates on a GPU
    mixture, call = Mixture(5), routed([[*row, 4] for row in IDS])
    layer = loaded("modelopt", mixture, n_shared_experts=1, fuse_shared_experts=True)
    mixture.assert_gives(mixed(layer, *call), *call)


def test_the_load_balancer_moves_whole_experts():
    mixture, call = Mixture(), routed(IDS)
    layer = loaded("modelopt", mixture)
    for tensor in layer.routed_experts.get_expert_weights():
        tensor.data.copy_(tensor.flip(0))
    mixture.experts.reverse()
    mixture.assert_gives(mixed(layer, *call), *call)


@pytest.mark.parametrize("method", BOTH)
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_reload_refills_the_memory_that_graphs_read(method, is_direct):
    def read():
        experts, config = layer.routed_experts, layer.routed_experts.quant_method.moe_kernel.fused_experts
        tensors = experts.w13_weight, config.w1_scale, config.g1_alphas, experts.w2_weight, config.w2_scale
        return [tensor.data for tensor in (*tensors, config.g2_alphas)]

    layer, call = loaded(method, Mixture()), routed(IDS[:1])
    captured = read()
    for new in Mixture(), Mixture():
        (direct.begin_direct_reload if is_direct else layerwise.initialize_layerwise_reload)(layer)
        load(layer, method, new)
        process(layer) if is_direct else layerwise.finalize_layerwise_reload(layer, None)
        new.assert_gives(mixed(layer, *call), *call)
        assert all(map(torch.Tensor.is_set_to, captured, read()))


def chosen(*args, **options):
    return made(*args, **options).routed_experts.quant_method.experts_cls.__name__


@pytest.mark.parametrize(("capability", "expected"), [(75, MARLIN), (80, OURS), (89, OURS), (90, OURS)])
def test_the_experts_that_are_chosen(pretend, capability, expected):
    pretend(capability)
    assert {chosen(method) for method in METHODS} == {expected}


@pytest.mark.parametrize(
    "options",
    [
        {"has_bias": True},
        {"activation": "gelu"},
        {"activation": "swigluoai"},
        {"activation": "gelu_tanh", "swiglu_limit": 7.0},
        {"swiglu_alpha": 1.7},
        {"qat_activation_key": kMxfp8Dynamic},
        {"params_dtype": torch.float32},
    ],
    ids=str,
)
def test_what_we_cannot_compute_stays_marlins(options):
    assert chosen(**options) == MARLIN


def test_lora_preloading_and_a_users_choice_keep_marlin(monkeypatch):
    with_lora = VllmConfig()
    with_lora.lora_config = LoRAConfig()
    assert chosen(config=with_lora) == MARLIN
    assert chosen(config=VllmConfig(load_config=LoadConfig(load_format="ipc_cache"))) == MARLIN
    assert chosen(config=VllmConfig(kernel_config=KernelConfig(moe_backend="marlin"))) == MARLIN
    monkeypatch.setitem(vars(envs), "VLLM_DISABLED_KERNELS", [OURS])
    assert chosen() == MARLIN


@pytest.mark.parametrize(
    ("backend", "expected"), [(ParallelConfig().all2all_backend, OURS), ("flashinfer_nvlink_one_sided", MARLIN)]
)
def test_of_all_to_all_dispatches_we_take_only_the_gathering_one(as_rank, backend, expected):
    as_rank(dp_size=2, ep_size=2, use_ep=True, all2all_backend=backend)
    assert chosen() == expected


def test_humming_gives_way_unless_it_quantises_inputs(monkeypatch):
    monkeypatch.setattr(HummingIndexedExperts, "is_supported_config", lambda *_: (True, None))
    assert (chosen(), chosen(has_bias=True)) == (OURS, HummingIndexedExperts.__name__)
    monkeypatch.setitem(vars(envs), "VLLM_HUMMING_INPUT_QUANT_CONFIG", {"dtype": "float8e4m3"})
    assert chosen() == HummingIndexedExperts.__name__


def test_a_models_own_method_keeps_its_kernel(monkeypatch):
    config = METHODS["modelopt"]()
    monkeypatch.setattr(type(config), "FusedMoEMethodCls", type("OwnModelOpt", (ModelOptNvFp4FusedMoE,), {}))
    assert chosen() == MARLIN


def test_a_hook_on_each_routes_result_is_refused():
    layer = loaded("modelopt", Mixture())
    layer.routed_experts.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
    with pytest.raises(NotImplementedError, match="post_gemm2_hook"):
        mixed(layer, *routed(IDS))
