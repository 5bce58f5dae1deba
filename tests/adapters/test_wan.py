"""What diffusers' Wan and its copies compute once they are patched."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dropin
from dropin.paths import taking

from .observing import launched, logged
from .wan_models import (
    GRID,
    OTHER_GRID,
    assert_rounds_to,
    diffusers,
    distance,
    gates_of,
    inputs_of,
    on_the_reference,
    random_gates,
    small_wan,
)

slow = pytest.mark.slow
# The interpreter takes its time for each head.
ONE_HEAD = {"num_attention_heads": 1, "attention_head_dim": 24}


@pytest.fixture(scope="module", autouse=True)
def vsa(load_kernel):
    return load_kernel("vsa")


@pytest.fixture
def stock(device):
    return small_wan().to(device, torch.float16)


@pytest.fixture
def grids(vsa, monkeypatch):
    """The grids that vsa is given. Its reference answers, for tests of what surrounds the call."""
    seen = []

    def attend(q, k, v, grid, sparsity, gate):
        seen.append(grid)
        out = vsa.reference.video_attention_bshd(q, k, v, grid, sparsity, gate)
        return out.to(q.dtype)

    monkeypatch.setattr("dropin.adapters.diffusers.processor.vsa.video_attention_bshd", attend)
    return seen


@torch.no_grad()
def run(model, grid=GRID, **inputs):
    return model(**inputs_of(model, grid) | inputs)[0]


def run_on_vsa(model, grid=GRID, **inputs):
    with launched() as names:
        out = run(model, grid, **inputs)
    assert "move_tokens" in names
    return out


def patched(stock, **options):
    return dropin.patch(copy.deepcopy(stock), **options)


def test_sparsity_and_gates_give_the_reference(vsa, stock):
    gates = random_gates()
    out = run_on_vsa(patched(stock, sparsity=0.5, gates=gates))
    assert_rounds_to(out, run(on_the_reference(vsa, stock, GRID, 0.5, gates)))
    for wrong in ((GRID, 0.5, None), (GRID, 0, gates), (OTHER_GRID, 0.5, gates)):
        assert distance(out, run(on_the_reference(vsa, stock, *wrong))) > 0.01


@pytest.mark.parametrize(
    ("sparsity", "dtype"), [(None, torch.float16), pytest.param(0, torch.bfloat16, marks=pytest.mark.gpu)]
)
@slow
def test_without_sparsity_it_computes_what_it_did(device, sparsity, dtype):
    stock = small_wan(**ONE_HEAD).to(device, dtype)
    with logged() as lines:
        model = patched(stock, sparsity=sparsity)
    assert_rounds_to(run_on_vsa(model), run(stock), dtype)
    assert any("WARNING" in line and "may be slower" in line for line in lines) == (sparsity is None)


@pytest.mark.gpu
@pytest.mark.parametrize("sparsity", [0, 0.7])
def test_real_heads_on_every_path(vsa, device, path, sparsity):
    """Patched on the CPU, and moved."""
    stock, grid = small_wan(attention_head_dim=128), (5, 9, 11)
    gates = random_gates(dim=256) if sparsity else {}
    model = patched(stock, sparsity=sparsity, gates=gates).to(device, torch.bfloat16)
    stock, inputs = stock.to(device, torch.bfloat16), inputs_of(model, grid, batch=2)
    with taking(path) as taken:
        out = run(model, **inputs)
    assert path in taken
    expected = on_the_reference(vsa, stock, grid, sparsity, gates) if sparsity else stock
    assert_rounds_to(out, run(expected, **inputs), torch.bfloat16)


def family(name, like):
    """A model's class and options, and the inputs that it takes beyond the usual."""

    def draw(*shape):
        return torch.randn(1, *shape).to(like)

    image = {"image_dim": 8, "added_kv_proj_dim": 24}
    with_image = {"encoder_hidden_states": draw(512, 8), "encoder_hidden_states_image": draw(2, 8)}
    animate = {
        "in_channels": 12, "latent_channels": 4, "motion_encoder_size": 8, "motion_style_dim": 8, "motion_dim": 4,
        "motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_encoder_dim": 8, "face_encoder_hidden_dim": 8,
        "face_encoder_num_heads": 2, "inject_face_latents_blocks": 1,
    }  # fmt: skip
    motion = {"pose_hidden_states": draw(4, 1, 4, 10), "face_pixel_values": draw(3, 1, 8, 8)}
    vace = {"vace_layers": [0], "vace_in_channels": 4}
    return {
        "i2v": ("WanTransformer3DModel", image, with_image),
        "2.2": ("WanTransformer3DModel", {}, {"timestep": torch.arange(20, device=like.device)[None] * 50}),
        "vace": ("WanVACETransformer3DModel", vace, {"control_hidden_states": draw(4, 2, 4, 10)}),
        "animate": ("WanAnimateTransformer3DModel", animate | image, with_image | motion),
        "chronoedit": ("ChronoEditTransformer3DModel", {}, {}),
        "skyreels": ("SkyReelsV2Transformer3DModel", {}, {}),
    }[name]


@pytest.mark.parametrize("name", ["i2v", "2.2", "vace", "animate", "chronoedit", "skyreels"])
@slow
def test_the_family(vsa, device, name):
    kind, options, inputs = family(name, torch.ones(1, dtype=torch.float16, device=device))
    stock = small_wan(kind, **ONE_HEAD, **options).to(device, torch.float16)
    gates = random_gates(("blocks.0", "vace_blocks.0") if name == "vace" else ("blocks.0",))
    out = run_on_vsa(patched(stock, sparsity=0.5, gates=gates), **inputs)
    assert_rounds_to(out, run(on_the_reference(vsa, stock, GRID, 0.5, gates), **inputs))


@pytest.mark.parametrize("kind", ["AnyFlow", "AnyFlowFAR", "Helios", "WanAnimate2"])
@slow
def test_relatives_that_attend_otherwise_are_refused_with_the_reason(kind):
    with torch.device("meta"):
        model = getattr(diffusers, f"{kind}Transformer3DModel")(num_layers=1)
    with pytest.raises(
        ValueError, match=f"sparsity=0.5 can replace nothing.*the model: {kind.removeprefix('Wan')[:6]}"
    ):
        dropin.patch(model, sparsity=0.5)


@pytest.mark.parametrize("gates", [pytest.param({}, marks=pytest.mark.gpu), random_gates()])
@slow
def test_float32_attends_in_bfloat16_if_sparsity_asks(vsa, device, gates):
    stock = small_wan(**ONE_HEAD).to(device)
    out = run_on_vsa(patched(stock, sparsity=0.5, gates=gates))
    assert_rounds_to(out, run(on_the_reference(vsa, stock, GRID, 0.5, gates)), torch.bfloat16)


def test_float32_is_not_rounded_otherwise(device, grids):
    stock = small_wan().to(device)
    model = patched(stock, sparsity=0)
    with logged() as lines:
        assert torch.equal(run(model), run(stock))
    assert not grids and "would round torch.float32" in lines[0]
    with torch.autocast(device, torch.bfloat16):
        assert_rounds_to(run(model), run(stock), torch.bfloat16)
    assert grids == [GRID]


def test_fusing_and_casting_after_the_patch(vsa, stock, grids):
    gates = random_gates()
    model = patched(small_wan(), sparsity=0.5, gates=gates).to(stock.device, torch.float16)
    model.fuse_qkv_projections()
    del model.blocks[0].attn1.to_q
    assert_rounds_to(run(model), run(on_the_reference(vsa, stock, GRID, 0.5, gates)))


def test_layers_that_wrap_the_projections_or_the_gate_are_called(vsa, stock, grids):
    """As LoRA's are. The model then keeps them when it is patched again."""
    gates = random_gates()
    model = patched(stock, sparsity=0, gates=gates)
    for each in (model, stock):
        each.blocks[0].attn1.to_v = torch.nn.Sequential(each.blocks[0].attn1.to_v, torch.nn.Tanh())
    model.blocks[0].to_gate_compress = torch.nn.Sequential(model.blocks[0].to_gate_compress, torch.nn.Dropout(1))
    dropin.patch(model, sparsity=0.5).blocks[0].to_gate_compress.train()
    assert_rounds_to(run(model), run(on_the_reference(vsa, stock, GRID, 0.5)))


@pytest.mark.parametrize("how", ["sequential", "block_level", "leaf_level", "layerwise"])
@pytest.mark.parametrize("patch_first", [False, True])
@slow
def test_offloading_before_or_after_the_patch(stock, device, grids, how, patch_first):
    import accelerate

    def offload(model):
        if how == "sequential":
            accelerate.cpu_offload(model, torch.device(device))
        elif how == "layerwise":
            model.enable_layerwise_casting(torch.float32, torch.float16)
        else:
            model.enable_group_offload(torch.device(device), offload_type=how, num_blocks_per_group=1)

    def patch(model):
        return dropin.patch(model, sparsity=0.5, gates=random_gates())

    inputs, expected = inputs_of(stock), run(patch(copy.deepcopy(stock)))
    model = stock if how == "layerwise" else stock.cpu()
    for step in (patch, offload) if patch_first else (offload, patch):
        step(model)
    with torch.no_grad():
        assert_rounds_to(model(**inputs)[0], expected)
    assert grids == [GRID] * 2


def test_threads_keep_their_own_grids(stock, grids):
    def wait_for_the_other(*_):
        both_have_a_grid.wait()

    model, both_have_a_grid = patched(stock, sparsity=0.5), threading.Barrier(2, timeout=60)
    expected = [run(model, grid) for grid in (GRID, OTHER_GRID)]
    model.blocks[0].register_forward_pre_hook(wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda grid: run(model, grid), (GRID, OTHER_GRID))), expected)
    assert sorted(grids) == [GRID, GRID, OTHER_GRID, OTHER_GRID]


def test_checkpointing_repeats_each_pass_on_its_own_grid(stock, grids):
    model = patched(stock, sparsity=0.5)
    model.enable_gradient_checkpointing()
    for loss in [model(**inputs_of(model, grid))[0].sum() for grid in (GRID, OTHER_GRID)]:
        loss.backward()
    assert grids == [GRID, OTHER_GRID] * 2


@slow
def test_training_has_the_references_gradients(vsa, stock):
    gates = {key: tensor.to(stock.device, torch.float16).requires_grad_() for key, tensor in random_gates().items()}
    model, reference = patched(stock, sparsity=0.5, gates=gates), on_the_reference(vsa, stock, GRID, 0.5, gates)
    with launched() as names:
        for each in (model, reference):
            each(**inputs_of(each))[0].float().square().sum().backward()
    assert "move_tokens" in names
    expected = dict(reference.named_parameters()) | gates
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and ("attn1" in name or "gate" in name):
            # Twice the roundings of a forward pass, and those of the backward pass.
            assert distance(parameter.grad, expected[name].grad) < 6 * torch.finfo(torch.float16).eps, name


@slow
def test_it_compiles_whole_for_grids_that_change(vsa, device, compile_whole):
    stock, gates = small_wan(**ONE_HEAD).to(device, torch.float16), random_gates()
    compiled = compile_whole(patched(stock, sparsity=0.5, gates=gates))
    for grid in (GRID, OTHER_GRID):
        assert_rounds_to(run_on_vsa(compiled, grid), run(on_the_reference(vsa, stock, grid, 0.5, gates), grid))


@slow
def test_a_mask_is_honoured_by_dense_attention_or_refused_with_gates(device, grids):
    stock = small_wan("SkyReelsV2Transformer3DModel", num_frame_per_block=2).to(device, torch.float16)
    model, grid = patched(stock, sparsity=0.5), (4, 1, 5)
    with logged() as lines:
        assert torch.equal(run(model, grid), run(stock, grid))
    assert not grids and len(lines) == 1 and "with no sparsity" in lines[0] and "attention mask" in lines[0]
    with pytest.raises(ValueError, match=r"with gates needs vsa.*attention mask"):
        run(dropin.patch(model, sparsity=0.5, gates=random_gates()), grid)


def test_diffusers_settings_reach_the_stock_processor_and_outlive_the_patch(stock, grids):
    own, splitting = stock.blocks[0].attn1.processor, diffusers.ContextParallelConfig(ring_degree=2)
    dropin.patch(stock, sparsity=0.5).set_attention_backend("_native_math")
    stock.blocks[0].attn1.processor._parallel_config = config = diffusers.ParallelConfig(splitting)
    with logged() as lines:
        run(stock)
    assert not grids and "context parallelism" in lines[0]
    assert dropin.unpatch(stock).blocks[0].attn1.processor is own
    assert (own._attention_backend, own._parallel_config) == ("_native_math", config)
    with pytest.raises(ValueError, match="context parallelism"):
        dropin.patch(stock)


def test_a_block_with_another_processor_is_left_and_still_runs(device, grids):
    stock = small_wan(num_layers=2).to(device, torch.float16)
    stock.blocks[1].attn1.set_processor(type("Mine", (type(stock.blocks[1].attn1.processor),), {})())
    with logged() as lines:
        model = patched(stock, sparsity=0, gates={})
    assert_rounds_to(run(model), run(stock))
    assert grids == [GRID] and lines == [
        "INFO dropin replaced blocks.*.attn1: attention on vsa at sparsity 0, without gates",
        "WARNING dropin left blocks.*.attn1: its processor, a Mine, may compute something other than Wan's",
    ]


def test_a_processor_set_after_the_patch_outlives_it():
    model = dropin.patch(small_wan(num_layers=2), sparsity=0.5, gates={})
    first, second = (block.attn1 for block in model.blocks)
    stock = second.processor.stock
    first.set_processor(own := lambda *_: None)
    dropin.unpatch(dropin.patch(model, sparsity=0.8))
    assert first.processor is own and second.processor is stock


def test_copies_stand_alone_and_unpatching_is_exact(stock, grids):
    model = patched(stock, sparsity=0.5, gates=random_gates())
    out, twins = run(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.blocks[0].to_gate_compress.weight.data.zero_()
    dropin.unpatch(model)
    assert all(torch.equal(run(twin), out) for twin in twins)
    for each in (model, *map(dropin.unpatch, twins)):
        assert torch.equal(run(each), run(stock)) and not gates_of(each) and not each.rope._forward_hooks


@pytest.mark.parametrize("sparsity", [-0.1, 80, float("nan"), "0.8", True, torch.tensor(0.5)])
def test_a_bad_sparsity_is_refused_by_name(stock, sparsity):
    dropin.patch(stock, sparsity=0.25)
    with pytest.raises((TypeError, ValueError), match=r"sparsity must be.* from 0 to 1, got") as error:
        dropin.patch(stock, sparsity=sparsity)
    assert repr(sparsity) in str(error.value) and stock.blocks[0].attn1.processor.sparsity == 0.25


def test_what_vsa_cannot_serve_is_refused_with_the_reason(stock):
    with pytest.raises(ValueError, match="only the whole transformer knows the grid"):
        dropin.patch(stock.blocks[0])
    with pytest.raises(ValueError, match="heads of up to 128 channels, not 132"):
        dropin.patch(small_wan(attention_head_dim=132, num_attention_heads=1))
    with pytest.raises(ValueError, match=r"sparsity=0.5 can replace nothing.*no Wan transformer"):
        dropin.patch(stock.condition_embedder, sparsity=0.5)
