"""The kernels as the `kernels` library sees them."""

import ast
import os

import jinja2
import pytest
import torch
import yaml
from kernels import Metadata
from kernels._rust import Backend, Build, Digest, DigestAlgorithm

from dropin.build import build
from dropin.project import NAMESPACE, ROOT, Kernel, kernel_names, python_name, source_folders

from .harness.hub import stand_in_hub
from .harness.processes import output_of

each_folder = pytest.mark.parametrize("folder", source_folders(), ids=[*kernel_names(), "umbrella"])

# `kernels` picks a variant by torch's own backend, so a CPU build of torch must say that it has CUDA.
DOWNLOAD_AND_RUN = """
from unittest import mock
import torch
from dropin.loading import choose_device
from dropin.problem import judge, make_problem
from dropin.suites.flash_mla.cases import Prefill
from kernels import get_kernel

device = choose_device()
with mock.patch.object(torch.version, "cuda", torch.version.cuda or (None if torch.version.hip else "12.8")):
    suite = get_kernel("dropin-kernels/dropin-suite", version=1, trust_remote_code=True)
    mla = get_kernel("dropin-kernels/flash-mla", version=1, trust_remote_code=True)
assert suite.flash_mla is mla
problem = make_problem("downloaded", Prefill(2, 16, 576, 64), mla, device)
judge(mla, problem, problem.call(mla))
print(mla.__file__)
"""


@each_folder
def test_official_parsers_accept_the_build(folder, tmp_path):
    kernel = Kernel.open(folder)
    variants = build(kernel, tmp_path)

    assert kernel.repo_id == f"{NAMESPACE}/{kernel.name}"
    assert [variant.name for variant in variants] == ["torch-cuda", "torch-rocm"]
    for variant, backend in zip(variants, (Backend.CUDA, Backend.ROCm), strict=True):
        metadata = Metadata.read_from_file(variant / "metadata.json")
        assert (str(metadata.name), metadata.version, metadata.license) == (kernel.name, 1, "Apache-2.0")
        assert metadata.backend.backend_type == backend
        assert metadata.kernel_depends == Build.open(folder).all_kernel_depends(backend)
        assert metadata.digest.files == Digest.hash_variant(DigestAlgorithm.SHA256, variant).files


@each_folder
def test_card_renders_and_names_every_export(folder, load_kernel):
    kernel = Kernel.open(folder)
    template = jinja2.Template((folder / "CARD.md").read_text(), undefined=jinja2.StrictUndefined)
    _, front_matter, body = template.render(repo_id="someone/something", version=1).split("---\n", 2)

    assert yaml.safe_load(front_matter)["library_name"] == "kernels"
    assert 'get_kernel("someone/something", version=1' in body
    assert [name for name in load_kernel(kernel.name).__all__ if f"`{name}`" not in body] == []


@each_folder
def test_exports_are_a_literal_list(folder, load_kernel):
    """kernel-builder reads `__all__` without importing."""
    kernel = Kernel.open(folder)
    statements = ast.parse((kernel.package / "__init__.py").read_text()).body
    [exports] = [s.value for s in statements if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == "__all__"]
    assert all(hasattr(load_kernel(kernel.name), name) for name in ast.literal_eval(exports))


def test_umbrella_holds_every_kernel(load_kernel):
    suite = load_kernel("dropin-suite")
    assert sorted(suite.__all__) == [python_name(name) for name in kernel_names()]
    assert all(getattr(suite, python_name(name)) is load_kernel(name) for name in kernel_names())


def test_every_kernel_has_the_same_runtime():
    copies = [Kernel.open(ROOT / "kernels" / name).package / "_runtime.py" for name in kernel_names()]
    assert len({copy.read_bytes() for copy in copies}) == 1


@pytest.mark.host
def test_download_then_load_offline(tmp_path):
    repos = {}
    for kernel in map(Kernel.open, source_folders()):
        repo = tmp_path / "repos" / kernel.name
        build(kernel, repo / "build")
        repos[kernel.repo_id] = {str(p.relative_to(repo)): p.read_bytes() for p in repo.rglob("*") if p.is_file()}
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGINGFACE_", "KERNELS_", "LOCAL_KERNELS")) and "proxy" not in name.lower()
    }

    with stand_in_hub(repos) as (endpoint, requests):
        environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        downloaded = output_of("-c", DOWNLOAD_AND_RUN, environment=environment)
        assert downloaded.startswith(str(tmp_path / "home"))
        assert any(path.endswith("/prefill.py") for path in requests)
        unwanted = "torch-cuda" if torch.version.hip else "torch-rocm"
        assert not any(unwanted in path for path in requests)

        requests.clear()
        assert output_of("-c", DOWNLOAD_AND_RUN, environment=environment | {"HF_HUB_OFFLINE": "1"}) == downloaded
        assert requests == []


@pytest.mark.host
@pytest.mark.parametrize("kernel_name", kernel_names())
def test_kernels_ci_tests_pass(kernel_name):
    script = "import sys, pytest, dropin.loading as loading; loading.choose_device(); sys.exit(pytest.main())"
    assert " passed" in output_of("-c", script, "-q", "-m", "kernels_ci", ROOT / "kernels" / kernel_name / "tests")
