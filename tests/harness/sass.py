"""A compiled kernel's machine code."""

import functools
import re
import subprocess
import tempfile

import triton


@functools.cache
def sass_of(binary):
    """All of it: Triton's own `asm["sass"]` stops after 64 KB."""
    return _dump(binary, "-sass")


def _dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def local_accesses(binary):
    """The instructions that read or write local memory, which is where spilled registers go."""
    return len(re.findall(r"\b(?:LDL|STL)\b", sass_of(binary)))


def stack_bytes(binary):
    """Each thread's memory for spilled registers, on either maker's cards."""
    if "amdgcn" in binary.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", binary.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", _dump(binary, "-res-usage"))[1])
