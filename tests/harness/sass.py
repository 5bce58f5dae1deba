"""A compiled kernel's machine code."""

import subprocess
import tempfile

import triton


def sass_of(binary):
    """All of it: Triton's own `asm["sass"]` stops after 64 KB."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
