"""The kernels as the `kernels` library sees them."""

import ast

import jinja2
import pytest
import yaml
from kernels import Metadata
from kernels._rust import Backend, Build, Digest, DigestAlgorithm

from dropin.build import build
from dropin.project import NAMESPACE, ROOT, Kernel, kernel_names, python_name, source_folders

from .harness.processes import output_of

each_folder = pytest.mark.parametrize("folder", source_folders(), ids=[*kernel_names(), "umbrella"])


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
    copies = [Kernel.open(ROOT / "kernels" / name).package / "_runtime" for name in kernel_names()]
    original, *others = [
        {file.name: file.read_bytes() for file in folder.glob("*.py")} for folder in (ROOT / "runtime", *copies)
    ]
    assert original and others == [original] * len(copies), "run `make sync`"


@pytest.mark.host
@pytest.mark.parametrize("kernel_name", kernel_names())
def test_kernels_ci_tests_pass(kernel_name):
    script = "import sys, pytest, dropin.loading as loading; loading.choose_device(); sys.exit(pytest.main())"
    assert " passed" in output_of("-c", script, "-q", "-m", "kernels_ci", ROOT / "kernels" / kernel_name / "tests")
