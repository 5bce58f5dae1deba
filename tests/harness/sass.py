"""A compiled kernel's machine code."""

import re
import subprocess
import tempfile

import triton


def sass_of(binary):
    """All of it: Triton's own `asm["sass"]` stops after 64 KB."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def local_accesses(binary):
    """The instructions that read or write local memory, which is where spilled registers go."""
    return len(re.findall(r"\b(?:LDL|STL)\b", sass_of(binary)))
