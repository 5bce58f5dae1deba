"""Finding, checking and keeping the `to_gate_compress` weights that diffusers drops."""

import copy
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

import dropin

from .observing import logged
from .wan_models import DIM, diffusers, gates_of, random_gates, small_wan

WEIGHT, BIAS = random_gates()


@pytest.fixture(autouse=True)
def _the_tests_build(load_kernel):
    load_kernel("vsa")


def save(folder, number=0, gates=None, dtype=torch.float32, **options):
    """Returns the gates as they were stored."""
    model = dropin.patch(
        small_wan(number=number), sparsity=0, gates=random_gates(number=number) if gates is None else gates
    )
    model.to(dtype).save_pretrained(folder, **options)
    return gates_of(model)


def load(name, **options):
    return diffusers.WanTransformer3DModel.from_pretrained(name, **options)


def found(model, **options):
    return gates_of(dropin.patch(model, sparsity=0.5, **options))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"max_shard_size": "3KB"}, marks=pytest.mark.slow),
        pytest.param({"max_shard_size": "3KB", "variant": "ema"}, marks=pytest.mark.slow),
        pytest.param({"safe_serialization": False}, marks=pytest.mark.slow),
    ],
)
def test_a_saved_model_gets_its_gates_back(tmp_path, options):
    gates = save(tmp_path, **options)
    model = load(tmp_path, variant=options.get("variant"))
    assert set(gates) == {WEIGHT, BIAS} and not gates_of(model)
    assert_same(found(model), gates)


@pytest.mark.slow
def test_subfolders_and_variants_are_told_apart_by_their_weights(tmp_path):
    places = [("transformer", None), ("transformer_2", None), ("transformer", "ema"), ("dense", None)]
    stored = [
        save(tmp_path / folder, number, {} if folder == "dense" else None, variant=variant)
        for number, (folder, variant) in enumerate(places)
    ]
    (tmp_path / "dense/diffusion_pytorch_model.broken.safetensors").write_bytes(b"cut short")
    for (folder, variant), gates in zip(places, stored, strict=True):
        model = load(tmp_path, subfolder=folder, variant=variant).bfloat16()
        with logged() as lines:
            assert_same(found(model), {key: tensor.bfloat16() for key, tensor in gates.items()})
        assert len(lines) == 1 and lines[0].endswith("with gates" if gates else "without gates")


@pytest.mark.slow
def test_the_hubs_cache_is_searched_in_every_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--wan"
    stored = {digit * 40: save(repository / "snapshots" / (digit * 40) / "transformer", int(digit)) for digit in "12"}
    for revision, gates in stored.items():
        options = {"subfolder": "transformer", "revision": revision, "cache_dir": tmp_path, "local_files_only": True}
        assert_same(found(load("someone/wan", **options)), gates)
    assert_same(found(small_wan(number=2), gates="someone/wan"), gates)


@pytest.mark.slow
def test_equal_weights_need_equal_gates(tmp_path):
    gates = save(tmp_path)
    save(tmp_path, dtype=torch.float16, variant="fp16")
    torch.testing.assert_close(found(load(tmp_path).half()), {key: tensor.half() for key, tensor in gates.items()})
    save(tmp_path, gates=random_gates(number=7), variant="other")
    with pytest.raises(ValueError, match="fit the model equally, but have different gates"):
        found(load(tmp_path))


@pytest.mark.slow
def test_gates_are_not_given_to_other_weights_unasked(tmp_path):
    gates, model = save(tmp_path), load(tmp_path)
    model.load_state_dict(small_wan(number=5).state_dict())
    with pytest.raises(ValueError, match="has gates, but the model's weights are not that checkpoint's"):
        found(model)
    assert found(model, gates={}) == {}
    assert_same(found(model, gates=tmp_path), gates)


def test_a_checkpoint_that_is_gone_is_reported(tmp_path):
    save(tmp_path / "wan")
    model = load(tmp_path / "wan")
    shutil.rmtree(tmp_path / "wan")
    with logged() as lines:
        assert found(model) == {}
    assert lines[1].startswith("WARNING dropin left to_gate_compress: the checkpoint that the model came from was not")


@pytest.mark.parametrize("prefix", ["blocks.0", "blocks.0.attn1", "model.diffusion_model.blocks.0.self_attn"])
def test_a_named_file_may_have_other_writers_keys(tmp_path, prefix):
    save_file(random_gates([prefix]) | {"other": torch.ones(1)}, tmp_path / "wan.safetensors")
    assert_same(found(small_wan(), gates=tmp_path / "wan.safetensors"), random_gates())


def test_patching_again_keeps_trained_gates_even_if_it_fails():
    given = random_gates()
    model = copy.deepcopy(dropin.patch(small_wan(), sparsity=0.5, gates=given))
    weight = model.blocks[0].to_gate_compress.weight
    weight.data += 1
    with pytest.raises(ValueError, match="lacks"):
        dropin.patch(model, sparsity=0.9, gates={WEIGHT: given[WEIGHT]})
    assert model.blocks[0].attn1.processor.sparsity == 0.5
    assert dropin.patch(model, sparsity=0.9).blocks[0].to_gate_compress.weight is weight
    assert_same(gates_of(model), random_gates() | {WEIGHT: given[WEIGHT] + 1})
    assert_same(found(model, gates=given), random_gates())
    assert found(model, gates={}) == {}


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        ({WEIGHT: torch.ones(DIM, DIM)}, f"lacks {BIAS}$"),
        (random_gates() | {WEIGHT: torch.ones(DIM, 3)}, rf"{WEIGHT} must have shape \[24, 24\], got \[24, 3\]"),
        (random_gates() | {BIAS: torch.ones(DIM, dtype=torch.int8)}, f"{BIAS} must be a floating-point tensor"),
        (random_gates() | {BIAS: torch.ones(DIM, device="meta")}, f"{BIAS} must hold values"),
        (random_gates() | {f"{WEIGHT}_scale": torch.ones(1)}, f"has {WEIGHT}_scale, which is not"),
        (random_gates(["blocks.0", "blocks.1"]), "has blocks.1.to_gate_compress.weight, which is not"),
        (random_gates(["blocks.0", "blocks.0.attn1"]), f"has {WEIGHT} twice"),
        ({"weight": torch.ones(1)}, "gates must have keys with to_gate_compress, got 1 others"),
        ("/no/such/file", "gates must name a file, or a folder.*got '/no/such/file'"),
        (__file__, "gates cannot be read from"),
        (True, "gates must be a path.*got bool"),
    ],
)
def test_bad_gates_are_refused_with_nothing_changed(gates, message):
    model = small_wan()
    own = model.blocks[0].attn1.processor
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        found(model, gates=gates)
    assert model.blocks[0].attn1.processor is own and not gates_of(model) and not model.rope._forward_hooks


def test_gates_are_as_trainable_as_their_blocks():
    model = small_wan()
    with torch.inference_mode():
        dropin.patch(model, sparsity=0.5, gates=random_gates())
    weight = model.blocks[0].to_gate_compress.weight
    assert weight.requires_grad and not weight.is_inference()
    frozen = dropin.patch(small_wan().requires_grad_(False), sparsity=0.5, gates=random_gates())
    assert not any(parameter.requires_grad for parameter in frozen.parameters())


def test_gates_need_a_sparsity_and_one_transformer(tmp_path):
    save(tmp_path)
    assert not gates_of(dropin.patch(load(tmp_path)))
    with pytest.raises(ValueError, match="need a sparsity, got sparsity=None"):
        dropin.patch(small_wan(), gates=tmp_path)
    with pytest.raises(ValueError, match="gates belong to one transformer, got a model with 0 and 1"):
        found(torch.nn.ModuleList([small_wan(), small_wan()]), gates=tmp_path)
