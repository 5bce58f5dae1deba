"""The package as a user installs it, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dropin.project import ROOT, kernel_names

from .harness.processes import output_of

pytestmark = pytest.mark.host

LOAD_AND_RUN = """
import os, torch
os.environ["TRITON_INTERPRET"] = "true"
import dropin
dropin.install()
import flashinfer
assert flashinfer.mm_fp4 is dropin.load("nvfp4").mm_fp4
codes, scales = flashinfer.nvfp4_quantize(torch.full((1, 16), 6.0).bfloat16(), 1.0)
print(dropin.__file__, dropin.load("nvfp4").__file__, flashinfer.mm_fp4(codes, codes.T, scales, scales.T).item())
"""


def test_an_installed_wheel_works_in_an_empty_folder(tmp_path):
    site, folder, home = tmp_path / "site", tmp_path / "empty", tmp_path / "home"
    folder.mkdir()
    output_of("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, ROOT)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.path.isabs(entry)]
    environment = {
        name: value for name, value in os.environ.items() if name not in ("LOCAL_KERNELS", "HF_ASSETS_CACHE")
    }
    environment |= {"PYTHONPATH": os.pathsep.join([str(site), *inherited]), "HF_HOME": str(home)}

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    rows = [line.split() for line in run(site / "bin/dropin", "check").splitlines()[2:]]
    assert sorted({row[0].partition("/")[0] for row in rows}) == kernel_names()
    assert {row[-1] for row in rows} == {"ok"}

    package, kernel, product = run("-c", LOAD_AND_RUN).split()
    assert package.startswith(str(site)) and kernel.startswith(str(home)) and product == "576.0"
    # A second run repairs the build, and rewrites nothing else.
    written = os.stat(kernel).st_mtime_ns
    Path(kernel).with_name("reference.py").write_text("damaged")
    Path(kernel).with_name(".DS_Store").touch()
    assert run("-c", LOAD_AND_RUN).split()[1] == kernel
    assert os.stat(kernel).st_mtime_ns == written and len(list(home.glob("**/builds/nvfp4/*"))) == 1

    assert "acme/dropin-suite@v1" in run(site / "bin/dropin", "publish", "--namespace", "acme", "--dry-run")
    assert list(folder.iterdir()) == []
    assert str(folder / "out/sconv/build/torch-cuda") in run(site / "bin/dropin", "build", "--out", folder / "out")
