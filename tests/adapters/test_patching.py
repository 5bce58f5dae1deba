"""`dropin.patch` itself, with the record that undoes it and the warning of a fallback."""

import copy
import pickle

import pytest
import torch
from torch import nn

import dropin
from dropin.adapters import fallback
from dropin.adapters.changes import Changes, summarise
from dropin.adapters.transformers import convolution

from .observing import logged
from .test_convolution import small_layer


@pytest.fixture
def model(load_kernel):
    load_kernel("sconv")
    layers = [small_layer("lfm2", "cpu"), small_layer("lfm2", "cpu"), small_layer("lfm2", "cpu", conv_L_cache=9)]
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


def patched_layers(model):
    return ["forward" in vars(layer._kernel_funcs["causal_conv1d_fn"]) for layer in model.layers]


def test_it_returns_the_model_and_logs_a_line_for_each_kind_of_layer(model):
    with logged() as lines:
        assert dropin.patch(model) is model
    assert lines == [
        "INFO dropin replaced layers.* (2): its convolution runs on sconv",
        "WARNING dropin left layers.*: sconv takes widths from 2 to 8, not 9",
    ]


def test_only_whole_numbers_in_names_are_merged():
    entries = [("a.0.attn1", "x"), ("a.12.attn1", "x"), ("a.3.attn2", "x"), ("a.4.attn1", "y"), ("", "z")]
    assert list(summarise(entries)) == ["a.*.attn1 (2): x", "a.*.attn2: x", "a.*.attn1: y", "the model: z"]


def test_nothing_to_replace_is_an_error_with_the_reasons(model):
    with pytest.raises(ValueError, match="nothing in model, a Linear, can be replaced: it has no layer"):
        dropin.patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="a Lfm2ShortConv, can be replaced: the model: sconv takes widths"):
        dropin.patch(model.layers[2])


def test_one_unpatch_undoes_two_patches_and_a_second_does_nothing(model):
    attributes = set(vars(model))
    assert patched_layers(dropin.patch(dropin.patch(model))) == [True, True, False]
    for _ in range(2):
        assert dropin.unpatch(model) is model
        assert not any(patched_layers(model)) and set(vars(model)) == attributes


@pytest.mark.parametrize("part_first", [False, True])
def test_unpatching_a_model_undoes_the_patches_of_its_parts(model, part_first):
    for target in (model.layers[0], model) if part_first else (model, model.layers[0]):
        dropin.patch(target)
    assert not any(patched_layers(dropin.unpatch(model)))


@pytest.mark.parametrize("earlier", [None, "", "layers.1"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_patch_leaves_the_model_as_it_was(model, monkeypatch, earlier, error):
    def fail_once(*arguments):
        monkeypatch.undo()
        convolution.apply(*arguments)
        raise error

    if earlier is not None:
        dropin.patch(model.get_submodule(earlier))
    before = patched_layers(model)
    monkeypatch.setattr(convolution, "apply", fail_once)
    with logged() as lines, pytest.raises(error):
        dropin.patch(model)
    assert (patched_layers(model), lines) == (before, [])
    assert not any(patched_layers(dropin.unpatch(model)))


@pytest.mark.parametrize("function", [dropin.patch, dropin.unpatch])
def test_a_pipeline_is_refused_with_what_to_pass(function):
    diffusers = pytest.importorskip("diffusers", minversion="0.43")
    with pytest.raises(TypeError, match=r"got DiffusionPipeline; of a pipeline, pass its \.transformer or \.model"):
        function(diffusers.DiffusionPipeline())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str$"):
        function("org/name")


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"sparsity": 0}, "sparsity=0"),
        ({"gates": "a.bin"}, "gates='a.bin'"),
        ({"gates": {"a": torch.ones(9)}}, "a dict"),
    ],
)
def test_an_option_with_no_effect_is_refused(model, options, shown):
    dropin.patch(model)
    with pytest.raises(ValueError, match=f"{next(iter(options))} applies only to diffusers' Wan, got {shown} for"):
        dropin.patch(model, **options)
    assert patched_layers(model) == [True, True, False]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_unpatched_alone(model, duplicate):
    twin = duplicate(dropin.patch(model))
    assert patched_layers(twin) == [True, True, False]
    assert not any(patched_layers(dropin.unpatch(twin)))
    assert patched_layers(model) == [True, True, False]


class Owner(nn.Module):
    shared = "the class's"

    def __init__(self):
        super().__init__()
        self.plain, self.child, self.weight, self._hidden = 1, nn.ReLU(), nn.Parameter(torch.ones(1)), 2
        self.register_buffer("buffer", torch.ones(1))

    @property
    def setting(self):
        return self._hidden

    @setting.setter
    def setting(self, value):
        self._hidden = value


@pytest.mark.parametrize("name", ["plain", "child", "weight", "buffer", "shared", "setting", "new"])
def test_every_kind_of_attribute_is_restored(name):
    owner, changes = Owner(), Changes()
    before, attributes, keys = getattr(owner, name, None), set(vars(owner)), list(owner.state_dict())
    for _ in range(2):
        value = nn.Tanh() if name in ("child", "new") else nn.Parameter(torch.zeros(1)) if name == "weight" else None
        changes.set(owner, name, value)
        assert getattr(owner, name) is value
    changes.undo()
    assert getattr(owner, name, None) is before
    assert (set(vars(owner)), list(owner.state_dict())) == (attributes, keys)


def test_undoing_survives_a_refused_value_and_an_attribute_that_is_gone():
    owner, changes = Owner(), Changes()
    changes.set(owner, "plain", 5)
    changes.set(owner, "new", 5)
    del owner.new
    with pytest.raises(TypeError):
        changes.set(owner, "weight", 5)
    changes.undo()
    assert owner.plain == 1


def test_a_fallback_warns_once_for_each_reason():
    with logged() as lines:
        for reason in "aba":
            fallback.note_fallback("this", reason)
    assert lines == [f"WARNING dropin: this runs on the framework's own code, because {reason}" for reason in "ab"]


def test_the_cpu_serves_only_in_the_interpreter(monkeypatch, device):
    assert fallback.wrong_device(torch.ones(1, device=device)) is None
    assert fallback.wrong_device(torch.ones(1, device="meta")) == "its input is on meta"
    monkeypatch.setattr(fallback, "_INTERPRETED", False)
    assert fallback.wrong_device(torch.ones(1)) == "its input is on cpu"


def test_an_older_framework_is_refused(model, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.27\.1 or later, but 5\.17\.0 is installed"):
        dropin.patch(model)
    assert not any(patched_layers(model))
