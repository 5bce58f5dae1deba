import functools
import gc
import itertools
import os
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from dropin import loading
from dropin.paths import available_paths, loaded_runtimes

from .harness.processes import forking

DEVICE = loading.choose_device()

# Otherwise each worker that meets torch.compile starts a pool of compilers as large as the machine.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# For workers and subprocesses, whose idle threads would spin on each other's cores after every small product.
os.environ.setdefault("OMP_NUM_THREADS", "1")

if DEVICE == "cpu":
    from .harness.shortcuts import skip_needless_work

    skip_needless_work()
    # Collect less often than every 700 objects, but not on a GPU, where garbage holds memory that others need.
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--local-loader", action="store_true", help="load kernels with get_local_kernel")
    parser.addoption("--namespace", help="test the kernels published under this Hub namespace, not local builds")
    parser.addoption("--host-tests", action="store_true", help="on a GPU, also run the slow tests that need none")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # An xdist worker inherits the controller's builds through the environment, and shares the cores.
        torch.set_num_threads(1)
    elif not config.option.namespace:
        builds = ExitStack()
        builds.enter_context(loading.local_builds())
        config.add_cleanup(builds.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (host := item.get_closest_marker("host")) and not host.kwargs.get("quick"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    options = item.config.option
    if item.get_closest_marker("gpu") and DEVICE != "cuda":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("host") and options.namespace:
        pytest.skip("tests local builds")
    if item.get_closest_marker("host") and DEVICE == "cuda" and not options.host_tests:
        pytest.skip("needs no GPU; pass --host-tests")


@pytest.fixture(scope="session")
def load_kernel(pytestconfig):
    """The only way in which tests reach a kernel."""
    from kernels import get_kernel, get_local_kernel

    @functools.cache
    def load(name):
        if namespace := pytestconfig.option.namespace:
            # `kernels` picks a variant by torch's own backend, so a CPU build of torch must say that it has CUDA.
            cuda = torch.version.cuda or (None if torch.version.hip else "12.8")
            with mock.patch.object(torch.version, "cuda", cuda):
                return get_kernel(f"{namespace}/{name}", version=1, trust_remote_code=True)
        if pytestconfig.option.local_loader:
            return get_local_kernel(loading.local_variant(name))
        return loading.load(name)

    return load


@pytest.fixture(scope="session")
def output_of_fork(tmp_path_factory):
    """(module, *arguments) -> what it prints, in a process of its own with the interpreter off."""
    # An empty cache, because a cached binary can hide a call to a function that Triton has removed.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # a sixth of the time
    with forking(environment) as output_of:
        yield output_of


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture(params=available_paths(DEVICE))
def path(request):
    return request.param


@pytest.fixture
def compile_whole():
    torch.compiler.reset()
    # On a CPU, Inductor would need a C++ compiler and show nothing more about an opaque op.
    return functools.partial(torch.compile, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")


@pytest.fixture(autouse=True)
def _release_gpu_memory():
    """Workers share one card."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def fresh_plans():
    """For a test that replaces something that plans read, such as the device's description or a tile size."""

    def forget():
        for runtime in loaded_runtimes():
            runtime.operation.forget_plans()

    forget()
    yield forget
    forget()


@pytest.fixture
def set_timer(monkeypatch):
    """For `dropin bench` with no GPU: its entrants take these times in turn, and the host takes 20 microseconds."""

    def set_times(*times):
        turns = itertools.cycle(times)
        monkeypatch.setattr("dropin.bench.time_call", lambda call, *_: (next(turns), call()))
        monkeypatch.setattr("dropin.bench.host_microseconds", lambda calls: 20.0)

    return set_times
