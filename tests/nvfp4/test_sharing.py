"""Layers that share an input run as one product, and give what they give apart, whatever is done to them."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn
from torch.nn.utils import prune

from dropin.paths import taking

from .checkpoint_tools import quantized
from .products import counting_products

NAMES = ("q", "k", "v")


class Attention(nn.Module):
    def forward(self, x, memory=None, between=None):
        q = self.q(x)
        if between is not None:
            between()
        return q, self.k(x if memory is None else memory), self.v(x if memory is None else memory)


@pytest.fixture
def make(nvfp4, device):
    """Each layer has its own global scale. Two have a bias, and two end within a tile of scales."""

    def build(weight_only=True, shared=True, factor=1.0, sizes=(24, 128, 8)):
        module = Attention()
        for place, (name, rows) in enumerate(zip(NAMES, sizes, strict=True)):
            tensors = quantized(nvfp4, rows, 64)[0]
            tensors["q.weight_scale_2"] *= factor * 3.1**place
            if name != "k":
                tensors["q.bias"] = torch.linspace(-factor, factor, rows)
            layer = nvfp4.NVFP4Linear.from_checkpoint(tensors, "q", weight_only=weight_only, scale_layout="linear")
            module.add_module(name, layer.to(device))
        if shared:
            nvfp4.share_input(module, *NAMES)
        return module

    return build


@pytest.fixture
def x(device):
    return torch.randn(1, 1, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


@pytest.fixture
def run(nvfp4):
    """Checks a call against the layers' own products, and gives the number that it took."""

    def call(module, x, memory=None, mode=torch.no_grad, through=None):
        with mode():
            with counting_products(nvfp4) as products:
                outputs = (module if through is None else through)(x, memory)
            inputs = (x, *[x if memory is None else memory] * 2)
            expected = [getattr(module, name)(each) for name, each in zip(NAMES, inputs, strict=True)]
        assert all(out.is_contiguous() for out in outputs)
        torch.testing.assert_close(list(outputs), expected, rtol=0, atol=0)
        return len(products)

    return call


def stored_bytes(module):
    storages = [tensor.untyped_storage() for tensor in (*module.buffers(), *module.q_shared_input.round.joined)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("weight_only", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_three_layers_are_one_product(make, run, x, path, weight_only):
    module, apart = make(weight_only), make(weight_only, shared=False)
    torch.testing.assert_close(module.state_dict(), apart.state_dict(), rtol=0, atol=0)
    with taking(path):
        assert run(module, x) == run(make(weight_only, sizes=(128, 128, 8)), x[0], mode=torch.inference_mode) == 1


def test_there_is_no_second_copy(make):
    module = make(sizes=(128, 128, 8))
    assert stored_bytes(module) == sum(buffer.nbytes for buffer in module.buffers())
    assert module.state_dict()["k.codes"].data_ptr() == module.k.codes.data_ptr()
    old = weakref.ref(module.q.codes.untyped_storage())
    module.to("meta")
    assert old() is None and module.q_shared_input.round.joined is None


@pytest.mark.slow
def test_a_module_is_freed_without_garbage_collection(make, x):
    module = make()
    with torch.no_grad():
        module(x)
    codes = weakref.ref(module.q.codes.untyped_storage())
    gc.collect()  # the interpreter leaves cycles of its own
    gc.disable()
    try:
        del module
        assert codes() is None
    finally:
        gc.enable()


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_joined_and_its_own(make, run, x, duplicate):
    module = make()
    twin = duplicate(module)
    twin.load_state_dict(make(factor=2.0).state_dict())
    assert run(twin, x) == run(module, x) == 1 and stored_bytes(twin) == stored_bytes(module)
    assert not torch.equal(twin.k.alpha_bits, module.k.alpha_bits)


def test_a_deep_copy_says_that_it_is_joined(make):
    assert "SharedInput(q, k, v, joined=True)" in repr(copy.deepcopy(make()))


def test_a_write_changes_the_shape_that_the_compiler_sees(nvfp4, x):
    as_shape = nvfp4.sharing.round.occasion_as_shape
    assert as_shape(x, False).shape == as_shape(x, False).shape != as_shape(x.neg_(), False).shape


@pytest.mark.parametrize("assign", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_moving_and_loading(make, run, x, device, assign, tmp_path):
    module, other = make().half().to("meta"), make(factor=2.0)
    save_model(other, tmp_path / "state")
    (module if assign else module.to_empty(device=device)).load_state_dict(
        load_file(tmp_path / "state", device), assign=assign
    )
    assert run(module.cpu().to(device), x) == 1 and torch.equal(module.v.alpha_bits, other.v.alpha_bits)


def assign_data(module):
    module.k.codes.data = module.k.codes.flip(0)


def load_another_input_scale(module):
    state = module.k.state_dict()
    module.k.load_state_dict(state | {"input_global_scale_bits": state["input_global_scale_bits"] + 2**22})


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x).add_(x[..., :1])


CHANGES = {
    "replaced": (lambda module: setattr(module.k, "codes", module.k.codes.flip(0)), 3),
    "data": (assign_data, 3),
    "input scale": (load_another_input_scale, 3),
    "wrapped": (lambda module: setattr(module, "k", Adapted(module.k)), 3),
    "hook": (lambda module: module.k.register_forward_hook(lambda _, x, out: -out), 3),
    "pre-hook": (lambda module: module.q.register_forward_pre_hook(lambda _, x: -x[0]), 3),
    "own forward": (lambda module: setattr(module.k, "forward", lambda x: x.repeat(1, 1, 2)), 1),
    "pruned": (lambda module: prune.l1_unstructured(module.v, "bias", 0.5), 2),
    "in place": (lambda module: module.k.codes.bitwise_xor_(8), 1),
    "bias": (lambda module: setattr(module.v.bias, "data", -module.v.bias.data), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize(("change", "products"), CHANGES.values(), ids=CHANGES)
def test_a_change_to_one_layer_counts(make, run, x, change, products):
    module = make(weight_only=change is not load_another_input_scale)
    change(module)
    assert run(module, x) == products


@pytest.mark.slow
def test_cross_attention_stops_wasting_work(nvfp4, make, run, x):
    module = make()
    assert run(module, x, -x) == 3
    with torch.no_grad(), counting_products(nvfp4) as products:
        module(x, -x)
        module(x)
        module(x)
    assert products == [24, 128, 8, 24, 128, 8, 264]


@pytest.mark.slow
def test_nothing_outlives_a_call_or_a_change_of_the_input(make, x):
    module = make()
    with torch.no_grad():
        assert torch.equal(module(x, between=x.neg_)[1], module.k(x))
    module = make()
    with torch.inference_mode():
        x = x.clone()
        with pytest.raises(ZeroDivisionError):
            module(x, between=lambda: 1 / 0)
        module.q(x)
        assert torch.equal(module.k(x.neg_()), module.k(x.clone()))


@pytest.mark.slow
def test_layers_that_are_called_out_of_order_take_no_part_of_an_earlier_call(make, x):
    class Backwards(nn.Module):
        def forward(self, x):
            return module.k(x), module.v(x), module.q(x)

    module = make()
    with torch.inference_mode():
        x = x.clone()
        Backwards()(x)
        assert torch.equal(Backwards()(x.neg_())[0], module.k(x))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_code_takes_no_part_of_an_earlier_run(make, x, compile_whole, mode):
    """Falcon-H1 calls `up_proj` first, and a server refills one input."""
    module = make()
    backwards = compile_whole(lambda x: (module.k(x), module.v(x), module.q(x)))
    with mode():
        x = x.clone()
        for _ in range(3):
            assert torch.equal(backwards(x.add_(1))[0], module.k(x))


@pytest.mark.slow
def test_gradients_many_rows_and_autocast(make, run, x, device):
    module = make().requires_grad_()
    assert run(module, x.repeat(2, 1, 1)) == 3
    with torch.autocast(device, torch.float16):
        assert run(module, x) == 3
    assert run(module, x, mode=torch.enable_grad) == 3
    sum(out.sum() for out in module(x)).backward()
    assert module.v.bias.grad.tolist() == [1] * 8


@pytest.mark.slow
def test_compiled_code_has_one_product_of_static_weights(nvfp4, make, run, x, compile_whole):
    module, graphs = make(), []
    compiled = compile_whole(module)
    assert run(module, x, through=compiled) == run(module, torch.cat([x, -x]), through=compiled) == 1
    module.load_state_dict(make(factor=2.0).state_dict(), assign=True)
    assert run(module, x, through=compiled) == 1
    module.k.codes = module.k.codes.flip(0)
    assert run(module, x, through=compiled) == 3

    torch.compiler.reset()
    with torch.inference_mode():
        module = make()
        assert torch.equal(compile_whole(lambda x: module(x, between=lambda: x.neg_()))(x.clone())[1], module.k(-x))

    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(make(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    [product] = [node for node in graphs[0].graph.nodes if node.target is nvfp4.ops.linear.default]
    assert all(node.meta["tensor_dict"]["_dynamo_static_input_type"] for node in product.args[2:5])


def test_bad_names(nvfp4, make, device):
    module = make(shared=False)
    module.wide, module.plain = nvfp4.NVFP4Linear(128, 8, device=device), nn.Linear(64, 8)
    for error, message, names in [
        (TypeError, "'plain', which is Linear", ("q", "plain")),
        (TypeError, "'absent'", ("q", "absent")),
        (ValueError, "two or more different", ("q", "q")),
        (ValueError, "'wide': 128", ("q", "wide")),
    ]:
        with pytest.raises(error, match=message):
            nvfp4.share_input(module, *names)
    with pytest.raises(TypeError, match="no container, got Sequential"):
        nvfp4.share_input(nn.Sequential(module.q, module.k), "0", "1")
    nvfp4.share_input(module, "q", "k")
    with pytest.raises(ValueError, match="share no input yet, got 'k'"):
        nvfp4.share_input(module, "v", "k")
