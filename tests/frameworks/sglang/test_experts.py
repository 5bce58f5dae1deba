"""SGLang's own MoE layer loads, arranges and runs its experts with our kernel in Marlin's place."""

from contextlib import ExitStack
from unittest import TestCase

import pytest
import torch
from sglang.srt.layers.moe.fused_moe_triton import layer as fused_moe
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import PackedTopKOutput, StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import marlin_utils_fp4, modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.runtime_context import get_context, get_flags, get_parallel

from ..nvfp4_experts import HIDDEN, Mixture, routed

FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
SHARDS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
IDS = [[0, 3], [2, 1], [3, -1]]


def compressed_tensors(inputs):
    group = {"targets": ["Linear"], "weights": FP4, "input_activations": inputs}
    return CompressedTensorsConfig.from_config({"format": "nvfp4-pack-quantized", "config_groups": {"group": group}})


METHODS = {
    "modelopt": lambda: modelopt_quant.ModelOptFp4Config(True, group_size=16, exclude_modules=[]),
    "compressed-tensors": lambda: compressed_tensors(FP4 | {"dynamic": "local"}),
    "compressed-tensors, weights only": lambda: compressed_tensors(None),
}
BOTH = ["modelopt", "compressed-tensors"]


class ReachedMarlinError(Exception): ...


@pytest.fixture(autouse=True)
def enter(monkeypatch):
    """As one rank on Hopper, where SGLang has chosen Marlin. A test can enter further overrides."""

    def reach_marlin(*_):
        raise ReachedMarlinError

    monkeypatch.setattr(marlin_utils_fp4, "marlin_make_workspace", reach_marlin)
    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    with ExitStack() as stack:
        stack.enter_context(get_context().override_server_args())
        stack.enter_context(get_flags().moe.override(runner_backend=MoeRunnerBackend.MARLIN))
        stack.enter_context(as_rank())
        yield stack.enter_context


def as_rank(tp=(0, 1), ep=(0, 1)):
    """Each is a rank and a count of ranks."""
    places = {"moe_tp_rank": tp[0], "moe_tp_size": tp[1], "moe_ep_rank": ep[0], "moe_ep_size": ep[1]}
    ranks = tp[1] * ep[1]
    return get_parallel().override(**places, tp_size=ranks, attn_tp_size=ranks, tp_group=None)


def load(layer, method, mixture):
    for index, projection, key, tensor in mixture.tensors(method):
        name = f"{'w2' if projection == 'down_proj' else 'w13'}_{key}"
        # As in Nemotron-H, an ungated expert's up takes the gate's place.
        shard = "w1" if projection == "up_proj" and not layer.moe_runner_config.is_gated else SHARDS[projection]
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, name, shard, index)


def filled(method, mixture, top_k=2, params_dtype=torch.bfloat16, **options):
    options |= {"params_dtype": params_dtype, "quant_config": METHODS[method](), "prefix": "mlp.experts"}
    layer = fused_moe.FusedMoE(len(mixture.experts), HIDDEN, mixture.inner, 0, top_k, **options)
    load(layer, method, mixture)
    return layer


def processed(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def loaded(*args, **options):
    return processed(filled(*args, **options))


def mixed(layer, x, ids, weights):
    return layer(x, StandardTopKOutput(weights, ids, None))


@pytest.mark.parametrize("method", METHODS)
def test_gate_and_up_keep_their_own_scales_and_weights_are_held_once(method):
    mixture, call = Mixture(), routed(IDS, torch.half)
    layer = loaded(method, mixture, params_dtype=torch.half)
    mixture.assert_gives(mixed(layer, *call), *call)
    codes = [tensor.numel() for name, tensor in layer.state_dict().items() if "scale" not in name]
    assert sum(codes) == 4 * 3 * 32 * HIDDEN // 2


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("modelopt", {"swiglu_limit": 0.5}, {"limit": 0.5}),
        ("compressed-tensors", {"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
        ("modelopt", {"apply_router_weight_on_input": True}, {"on_input": True}),
    ],
)
def test_an_option_is_honoured(method, options, expected):
    mixture, call = Mixture(), routed([[1], [3]])
    mixture.assert_gives(mixed(loaded(method, mixture, top_k=1, **options), *call), *call, **expected)


@pytest.mark.parametrize("method", BOTH)
def test_ungated_experts_with_a_routed_scaling_factor(method):
    mixture, (x, ids, weights) = Mixture(is_gated=False), routed(IDS)
    layer = loaded(method, mixture, activation="relu2", is_gated=False, routed_scaling_factor=2.5)
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    mixture.assert_gives(mixed(layer, x, ids, weights), x, ids, 2.5 * weights, activation="relu2")


def test_rows_that_a_checkpoint_already_has_in_turn():
    mixture, call = Mixture(), routed(IDS)
    layer = filled("modelopt", mixture)
    for tensor in layer.w13_weight.data, layer.w13_weight_scale.data.view(torch.uint8):
        tensor.copy_(torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2))
    layer.inference_moe_w13_interleaved = True
    mixture.assert_gives(mixed(processed(layer), *call), *call)


@pytest.mark.parametrize("method", BOTH)
def test_a_tensor_parallel_rank(enter, method):
    enter(as_rank(tp=(1, 2)))
    mixture, call = Mixture(inner=96), routed(IDS)
    mixture.assert_gives(mixed(loaded(method, mixture), *call), *call, columns=slice(48, 96))


@pytest.mark.parametrize("method", BOTH)
@pytest.mark.parametrize(("rank", "held"), [(0, [0, 1, 4]), (1, [2, 3, 4])])
def test_an_expert_parallel_rank_with_a_fused_shared_expert(enter, method, rank, held):
    enter(as_rank(ep=(rank, 2)))
    mixture, (x, ids, weights) = Mixture(5), routed([[*row, 4] for row in IDS])
    layer, weights = loaded(method, mixture, top_k=3, num_fused_shared_experts=1), weights.bfloat16().float()
    packed = PackedTopKOutput(ids << 16 | weights.view(torch.int32) >> 16, None)
    for out in layer(x, packed), mixed(layer, x, ids, weights):
        mixture.assert_gives(out, x, ids.where(torch.isin(ids, torch.tensor(held)), -1), weights)


def test_the_load_balancer_moves_whole_experts():
    mixture, call = Mixture(), routed(IDS)
    layer = loaded("compressed-tensors", mixture)
    for tensor in layer.parameters():
        tensor.copy_(tensor.flip(0))
    mixture.experts.reverse()
    mixture.assert_gives(mixed(layer, *call), *call)


@pytest.mark.parametrize("method", BOTH)
def test_an_update_is_refused_and_leaves_the_experts_whole(method):
    mixture, call = Mixture(), routed(IDS)
    layer = loaded(method, mixture)
    for parameter in layer.w13_weight, layer.w2_weight_scale:
        with pytest.raises(NotImplementedError, match="cannot update"):
            parameter.weight_loader(parameter, torch.zeros(()), "w13_weight", shard_id="w1", expert_id=0)
    mixture.assert_gives(mixed(processed(layer), *call), *call)


def test_the_runner_is_one_graph(compile_whole):
    mixture, (x, ids, weights) = Mixture(), routed(IDS)
    layer = loaded("modelopt", mixture)
    dispatched = layer.dispatcher.dispatch(x, StandardTopKOutput(weights, ids, None))
    mixture.assert_gives(compile_whole(layer.run_moe_core)(dispatched).hidden_states, x, ids, weights)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"with_bias": True}, "biases"),
        ({"activation": "gelu"}, "gated gelu"),
        ({"activation": "gelu_tanh", "swiglu_limit": 7.0}, "swiglu_limit of 7.0"),
        ({"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}, "no gemm1_alpha, gemm1_clamp_limit"),
        ({"no_combine": True, "inplace": False}, "no_combine"),
        ({"apply_router_weight_on_input": True}, "inputs of 2 routes"),
    ],
)
def test_what_we_cannot_compute_stays_marlins(options, reason):
    with TestCase().assertLogs("dropin") as logs, pytest.raises(ReachedMarlinError):
        loaded("modelopt", Mixture(), **options)
    assert reason in logs.output[0]


@pytest.mark.parametrize("fields", [{"enable_lora": True}, {"enable_paged_experts": True}, {"dwdp_size": 2}], ids=str)
def test_what_reads_marlins_layout_keeps_it(fields):
    layer = filled("modelopt", Mixture())
    with get_context().override_server_args(**fields), pytest.raises(ReachedMarlinError):
        processed(layer)


def test_a_user_who_names_marlin_gets_it():
    with get_flags().moe.override(runner_backend_explicit=True), pytest.raises(ReachedMarlinError):
        loaded("modelopt", Mixture())
