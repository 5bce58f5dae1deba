"""Transformers' DSA indexers on ours. Each call is compared with the layer's own code, on the same inputs and cache."""

import copy
import pickle
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dropin
from dropin.adapters.changes import Changes
from dropin.adapters.transformers import indexer as adapter

from .latent_models import VOCABULARY, build, decode, transformers
from .observing import launched, logged

slow = pytest.mark.slow
HEADS = 8


def dsa_model(kind, device, dtype=torch.bfloat16, **options):
    """Only its indexers are patched, which saves interpreting the attention."""
    model = build(
        kind, device, dtype, **{"index_n_heads": HEADS, "index_topk": 2 if kind == "deepseek_v4" else 4} | options
    )
    for name, parameter in model.named_parameters():
        if ".indexer." in name and parameter.ndim + ("softmax_scaling" in name) > 1:
            parameter.data.normal_(0, 0.3)
    return model


def prompts(device, padding=(0, 3), length=9):
    """No token comes twice: without RoPE its keys would tie, but for the order of torch's sums."""
    tokens = (torch.arange(length) + 7 * torch.arange(len(padding))[:, None]) % VOCABULARY
    return tokens.to(device), (torch.arange(length) >= torch.tensor(padding)[:, None]).long().to(device)


def patch_indexers(model, **options):
    adapter.apply(model, Changes(), **options)
    return model


def indexers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Indexer")]


def chosen(indices):
    return [sorted(index for index in row if index >= 0) for row in indices.flatten(0, 1).tolist()]


@contextmanager
def compared(model):
    """Yields a list of each query's chosen keys, with those that the layer's own code chooses."""
    pairs, expected = [], []

    def before(layer, args, kwargs):
        args, kwargs = copy.deepcopy((args, kwargs))
        expected.append(chosen(type(layer).forward(layer, *args, **kwargs)))

    def after(layer, args, indices):
        pairs.extend(zip(chosen(indices), expected.pop(), strict=True))

    hooks = [layer.register_forward_pre_hook(before, with_kwargs=True) for layer in indexers(model)]
    hooks += [layer.register_forward_hook(after) for layer in indexers(model)]
    with torch.no_grad():
        yield pairs
    for hook in hooks:
        hook.remove()


def assert_keeps_the_selection(model, run):
    dropin.load("indexer")
    with compared(model) as pairs, logged() as lines, launched() as names:
        run(model)
    assert names and not lines
    assert [ours for ours, _ in pairs] == [theirs for _, theirs in pairs]
    assert any(theirs and theirs != list(range(theirs[0], theirs[-1] + 1)) for _, theirs in pairs), "none was skipped"


@slow
def test_every_installed_indexer_is_known_or_of_another_kind():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {source.parent.name for source in sources if re.search(rb"\nclass \w+Indexer\(", source.read_bytes())}
    assert found == {*adapter.KNOWN_INDEXERS, "kolibri1_1", "minimax_m3_vl", "qwen4", "qwen4_exp", "qwen4_moe"}


@pytest.mark.parametrize(
    ("kind", "static"),
    [
        pytest.param(kind, static, marks=() if kind == "deepseek_v32" and not static else slow)
        for kind in adapter.KNOWN_INDEXERS
        for static in (False, True)
        if not static or kind in ("deepseek_v32", "deepseek_v4", "glm5_next")
    ],
)
def test_each_model_with_padding_on_the_left_and_in_the_middle(device, kind, static):
    tokens, mask = prompts(device, length=17 if kind == "deepseek_v4" else 12)
    mask[0, 4:6] = 0
    steps = (tokens.shape[1] - 3, 2, 1)
    model = patch_indexers(dsa_model(kind, device))
    assert_keeps_the_selection(model, lambda model: decode(model, tokens, mask, steps, static))


@slow
@pytest.mark.parametrize("kind", ["deepseek_v32", "dots3_note", "glm5_next"])
def test_packed_sequences_in_float16(device, kind):
    model = patch_indexers(dsa_model(kind, device, torch.float16))
    tokens, _ = prompts(device, padding=[0], length=16)
    bounds = torch.tensor([0, 3, 16], dtype=torch.int32, device=device)
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 13, "max_length_k": 13}
    positions = torch.cat([torch.arange(length, device=device) for length in (3, 13)])[None]
    assert_keeps_the_selection(model, lambda model: model(tokens, position_ids=positions, use_cache=False, **packing))


@slow
def test_float32_queries_are_scored_a_part_at_a_time(device, monkeypatch):
    model, (tokens, mask) = patch_indexers(dsa_model("dots3_note", device)), prompts(device)
    monkeypatch.setattr("dropin.adapters.transformers.indexer_selection._MOST_PRODUCTS", 2 * HEADS * 9 * 4)
    assert_keeps_the_selection(model, lambda model: decode(model, tokens, mask, (9,)))


@slow
def test_a_layer_compiles_whole_for_a_cache_that_grows(device, compile_whole):
    model, (tokens, mask) = patch_indexers(dsa_model("glm5_next", device)), prompts(device, length=13)
    [layer] = indexers(model)
    # Inductor would round the queries in other places.
    layer.forward = compile_whole(layer.forward, backend="aot_eager")
    assert_keeps_the_selection(model, lambda model: decode(model, tokens, mask, (10, 1, 1, 1)))


@slow
def test_a_cropped_cache_and_a_copied_model(device):
    model = pickle.loads(pickle.dumps(copy.deepcopy(patch_indexers(dsa_model("deepseek_v32", device)))))
    tokens, _ = prompts(device, length=12)

    def run(model):
        cache = model(tokens[:, :3]).cache
        cache.crop(-1)
        model(tokens[:, 3:], cache=cache)

    assert all(layer.forward.args[0] is layer for layer in indexers(model))
    assert_keeps_the_selection(model, run)


@slow
def test_layers_that_accelerate_has_hooked(device):
    hooks, model = pytest.importorskip("accelerate.hooks"), dsa_model("deepseek_v32", device)
    hooks.attach_align_device_hook(model, device)
    tokens, mask = prompts(device)
    assert_keeps_the_selection(patch_indexers(model), lambda model: decode(model, tokens, mask, (9,)))


class _Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes, self.ops = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.add(op)
        self.shapes.add(tuple(getattr(result, "shape", ())))
        return result


@slow
def test_decoding_keeps_no_scores_by_head_and_makes_no_new_plans(device, monkeypatch):
    model, (tokens, _) = patch_indexers(dsa_model("deepseek_v32", device)), prompts(device, [0], length=24)
    plans, plan = [], dropin.load("indexer")._runtime.Plan
    with torch.no_grad():
        cache = model(tokens[:, :18]).cache
        model(tokens[:, 18:19], cache=cache)
        monkeypatch.setattr(plan, "__init__", lambda *args, make=plan.__init__: plans.append(make(*args)))
        for step in range(19, 23):
            model(tokens[:, step : step + 1], cache=cache)
        assert len(plans) <= 1
        with _Watch() as watch:
            model(tokens[:, 23:], cache=cache)
    assert not any(shape[-2:] == (HEADS, 24) for shape in watch.shapes)
    assert not {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default} & watch.ops


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device(device):
    model, (tokens, mask) = dropin.patch(dsa_model("deepseek_v32", device)), prompts(device, length=12)
    [layer] = indexers(model)
    decode(model, tokens, mask, (10, 1))
    layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    assert decode(model, tokens, mask, (10, 1, 1)).isfinite().all()


@slow
def test_fp8_changes_a_few_keys_of_a_prefill_and_none_of_a_step(device):
    model = patch_indexers(dsa_model("deepseek_v32", device, index_topk=16), fp8_indexer=True)
    tokens, mask = prompts(device, padding=[0], length=64)
    with compared(model) as pairs:
        decode(model, tokens, mask, (63, 1))
    changed = [len(set(theirs) - set(ours)) for ours, theirs in pairs]
    assert 0 < sum(changed) < 0.05 * 16 * 48 and changed[-1] == 0
    assert all(len(ours) == len(theirs) for ours, theirs in pairs)


def test_fp8_is_refused_where_it_would_do_nothing(device):
    with pytest.raises(ValueError, match=r"fp8_indexer needs a DSA indexer .* DeepseekV3ForCausalLM"):
        dropin.patch(build("deepseek_v3", device), fp8_indexer=True)
    with pytest.raises(TypeError, match="fp8_indexer must be True or False, got 'no'"):
        dropin.patch(build("deepseek_v32", device), fp8_indexer="no")


def test_float32_is_handed_back_and_unpatching_restores_the_layer(device):
    model, (tokens, mask) = dsa_model("deepseek_v32", device, torch.float32), prompts(device)
    expected = decode(model, tokens, mask)
    with logged() as lines:
        assert torch.equal(decode(dropin.patch(model), tokens, mask), expected)
    assert any("indexer: chooses keys" in line for line in lines)
    assert any(re.search("DeepseekV32Indexer runs on the framework's own code.*float32", line) for line in lines)
    assert "forward" not in vars(indexers(dropin.unpatch(model))[0])


@pytest.mark.parametrize("change", ["channels", "release", "instance"])
def test_a_layer_that_ours_would_not_match_is_left(device, monkeypatch, change):
    model = dsa_model("deepseek_v32", device, index_head_dim=96 if change == "channels" else 128)
    [layer] = indexers(model)
    if change == "release":
        monkeypatch.setattr(adapter, "digest", lambda indexer: "another")
    elif change == "instance":
        layer.forward = print
    with logged() as lines:
        dropin.patch(model)
    reason = "96 channels" if change == "channels" else "code is not that of"
    assert any(re.match(f"WARNING dropin left .*indexer: .*{reason}", line) for line in lines)
    assert vars(layer).get("forward", print) is print
