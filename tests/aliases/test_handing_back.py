"""What a replaced function does with a call that the kernel cannot take."""

import importlib
import inspect
import pickle
import warnings

import pytest
import torch

import dropin
from dropin import aliases
from dropin.aliases import flash_mla as flash_mla_table
from dropin.aliases import flashinfer as flashinfer_table
from dropin.aliases import overlay
from dropin.aliases.alias import Alias, CallsWith
from dropin.aliases.replacements import replace, replacement_of
from dropin.requirements import RequirementError

pytestmark = pytest.mark.filterwarnings("error:dropin")

FLASHINFER = """
    __version__ = "7"
    def fp4_quantize(input, global_scale=None, sf_vec_size=16, sf_use_ue8m0=False, is_sf_swizzled_layout=True, new=0):
        return input + 1, input
    def mm_fp4(*args, **kwargs): return "theirs"
    mm_fp4.is_backend_supported = lambda backend: backend == "cudnn"
"""


@pytest.fixture
def flashinfer(site):
    site("flashinfer/__init__.py", FLASHINFER)
    dropin.install("flashinfer")
    return importlib.import_module("flashinfer")


@pytest.fixture
def x(device):
    return torch.full((2, 32), 6.0, dtype=torch.half, device=device)


def test_a_call_that_we_take_is_ours(flashinfer, x):
    assert flashinfer.fp4_quantize(x, 1.0)[0].unique().tolist() == [0x77]


@pytest.mark.parametrize(
    ("args", "kwargs", "reason"),
    [
        ((), {"new": 1}, "takes no new"),
        ((1.0, 16, False, True, 1), {}, "takes no new"),
        ((1.0, 32, True), {}, "sf_vec_size must be 16"),
    ],
)
def test_what_we_lack_goes_to_the_original_with_one_warning(flashinfer, x, args, kwargs, reason):
    with pytest.warns(UserWarning, match=f"flashinfer.fp4_quantize to the original.*{reason}") as caught:
        results = [flashinfer.fp4_quantize(x, *args, **kwargs)[0] for _ in range(2)]
    assert len(caught) == 1 and all(torch.equal(result, x + 1) for result in results)


def test_a_bad_argument_still_raises(flashinfer, x):
    with pytest.raises(TypeError, match="must be a tensor"):
        flashinfer.fp4_quantize("x", 1.0)
    with pytest.raises(TypeError, match="multiple values"):
        flashinfer.fp4_quantize(x, 1.0, input=x)


def test_the_originals_attributes_stay(flashinfer):
    assert flashinfer.__version__ == "7" and flashinfer.mm_fp4.is_backend_supported("cudnn")
    assert "new" in inspect.signature(flashinfer.fp4_quantize).parameters
    assert pickle.loads(pickle.dumps(flashinfer.mm_fp4)) is flashinfer.mm_fp4


def test_a_faster_original_is_left_and_the_gpu_is_not_asked_before_a_call(site, monkeypatch):
    asked = []
    monkeypatch.setattr(flashinfer_table, "cuda_major", lambda: asked.append(True) or 10)
    site("flashinfer/__init__.py", FLASHINFER)
    dropin.install("flashinfer")
    from flashinfer import mm_fp4

    assert not asked
    assert mm_fp4() == mm_fp4() == "theirs" and len(asked) == 1


def test_an_original_may_keep_only_the_calls_with_some_argument():
    left = (CallsWith("indices", lambda: "it is faster"),)
    function = replace("server", "f", lambda q, indices=None: "theirs", lambda q, indices=None: "ours", left)
    assert [function(0), function(0, None), function(0, 1), function(0, indices=1)] == ["ours"] * 2 + ["theirs"] * 2


@pytest.mark.parametrize(("major", "tokens", "is_left"), [(9, 2, True), (9, 1, False), (8, 2, False)])
def test_a_wide_fp8_decode_is_left_where_flash_mla_has_one(monkeypatch, major, tokens, is_left):
    def ours(q, indices=None, *, descale_q=None):
        return q + 1

    monkeypatch.setattr(flash_mla_table, "cuda_major", lambda: major)
    left, q = flash_mla_table.LEFT["flash_mla_with_kvcache"], torch.zeros(1, tokens, 16, 8)
    fork = replace("server", "f", lambda q, indices=None, descale_q=None: q, ours, left)
    torch.compiler.reset()
    traced = torch.compile(fork, fullgraph=True, backend="eager")
    assert fork(q, descale_q=q).any() == traced(q, descale_q=q).any() != is_left
    assert fork(q).all() and fork(q, q).all()
    assert replace("server", "f", lambda q, indices=None: q, ours, left)(q, descale_q=q).all()


def test_arguments_in_another_order_keep_their_meaning():
    function = replace("server", "f", lambda a, b=0, c=0: None, lambda a, c=0, *, b=0: (a, b, c))
    assert function(1, 2, 3) == function(1, 2, c=3) == (1, 2, 3)


def test_an_omitted_argument_has_the_originals_default():
    function = replace("server", "f", lambda a, b=1, c=2: None, lambda a, b=0, *, c=0, d=3: (a, b, c, d))
    assert function(0) == function(0, 1, 2) == (0, 1, 2, 3)


def test_a_call_without_an_argument_that_only_we_need_goes_back():
    function = replace("server", "f", lambda a: "theirs", lambda a, sizes: "ours")
    with pytest.warns(UserWarning, match="ours needs sizes"):
        assert function(0) == "theirs"


def test_an_original_that_calls_another_replaced_function_warns_once():
    inner = replace("server", "inner", lambda x, new: "theirs", lambda x: "ours")
    outer = replace("server", "outer", lambda x, new: inner(x, new=new), lambda x: "ours")
    with pytest.warns(UserWarning, match="server.outer") as caught:
        assert outer(0, new=1) == "theirs"
    assert len(caught) == 1


def refusing(runtime):
    def ours(x, scale=1):
        if x.shape[0] > 2:
            raise runtime.UnsupportedError(f"x must have at most 2 rows, got {x.shape[0]}")
        return x * scale

    return replace("server", "f", lambda x, scale=1, new=0: -x, ours, left=(lambda: None,))


def test_a_refusal_warns_once_whatever_the_value(load_kernel):
    function = refusing(load_kernel("nvfp4")._runtime)
    with pytest.warns(UserWarning, match="at most 2 rows, got 3") as caught:
        assert [function(torch.ones(rows))[0] for rows in (2, 3, 4)] == [1, -1, -1]
    assert len(caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_whole(load_kernel, flashinfer, compile_whole, x, dynamic):
    function = refusing(load_kernel("nvfp4")._runtime)
    scale = torch.ones(1, device=x.device)

    def model(x, tall):
        codes, _ = flashinfer.fp4_quantize(x, scale)
        return codes, flashinfer.fp4_quantize(x, new=1)[0], function(x, scale=2), function(tall)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        codes, unknown, taken, refused = compile_whole(model, dynamic=dynamic)(x, x.repeat(2, 1))
    assert [result.unique().tolist() for result in (codes, unknown, taken, refused)] == [[0x77], [7], [12], [-6]]
    reasons = [str(warning.message) for warning in caught if "dropin hands" in str(warning.message)]
    assert len(reasons) == 2 and "takes no new" in reasons[0] and "server.f" in reasons[1]


@pytest.mark.gpu
def test_in_a_cuda_graph(flashinfer, x):
    scale = torch.ones(1, device=x.device)
    flashinfer.fp4_quantize(x, scale)
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="takes no new"), torch.cuda.graph(graph):
        ours, theirs = flashinfer.fp4_quantize(x, scale)[0], flashinfer.fp4_quantize(x, new=1)[0]
    x.neg_()
    graph.replay()
    assert ours.unique().tolist() == [0xFF] and theirs.unique().tolist() == [-5]


def test_names_imported_earlier_are_reached(site):
    site("flashinfer/__init__.py", FLASHINFER)
    site("flashinfer/user.py", "from flashinfer import fp4_quantize as quantize, __version__")
    user = importlib.import_module("flashinfer.user")
    dropin.install("flashinfer")
    assert replacement_of(user.quantize) and user.quantize is importlib.import_module("flashinfer").fp4_quantize


def test_an_original_that_the_user_took_earlier_stays_so(site):
    site("flashinfer/__init__.py", FLASHINFER)
    site("server.py", "from flashinfer import fp4_quantize")
    user = importlib.import_module("server")
    dropin.install("flashinfer")
    assert user.fp4_quantize is replacement_of(importlib.import_module("flashinfer").fp4_quantize).original


def test_names_taken_in_a_circular_import_are_reached(site):
    site("flashinfer/__init__.py", FLASHINFER + "    from . import user")
    site("flashinfer/user.py", "from flashinfer import fp4_quantize")
    dropin.install("flashinfer")
    assert replacement_of(importlib.import_module("flashinfer.user").fp4_quantize)


def test_adapters_overrides_and_hooks(site, tmp_path):
    site("server/__init__.py", "def double(x): return 'theirs'\ndef gate(): return False")
    alias = Alias(
        "nvfp4",
        ("double",),
        adapters={"double": lambda kernel, original: lambda x: (kernel.SfLayout.layout_8x4 * x, original(x))},
        overrides={"gate": lambda kernel, original: lambda: not original()},
        hook=lambda module: setattr(module, "seen", module.gate()),
    )
    aliases._FINDER.add({"server": alias, "server.absent": alias})
    server = importlib.import_module("server")
    assert server.double(2) == (2, "theirs") and server.seen is True
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("server.absent")


def test_a_framework_still_loads_where_the_kernels_cannot(site, monkeypatch):
    def refuse(name):
        raise RequirementError("the kernels need triton 3.6")

    monkeypatch.setattr(overlay, "load", refuse)
    site("flashinfer/__init__.py", FLASHINFER)
    dropin.install("flashinfer")
    with pytest.warns(UserWarning, match="leaves flashinfer as it is: the kernels need triton"):
        from flashinfer import mm_fp4
    assert mm_fp4() == "theirs"
