"""Run the Python snippets of the docs and cards, each page's in order: `python -m tests.harness.snippets`.

Without a GPU their sizes are far too large for the interpreter, so each call is checked and planned, but not launched.
"""

import os
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

import dropin
from dropin import loading
from dropin.project import ROOT, Kernel, kernel_names


def pages():
    return [ROOT / "README.md", ROOT / "CARD.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("kernels/*/CARD.md")]


def snippets_of(page, device):
    text = page.read_text()
    if page.name == "CARD.md":
        text = text.replace("{{ repo_id }}", Kernel.open(page.parent).repo_id).replace("{{version}}", "1")
    if device == "cpu":
        text = text.replace('"cuda"', '"cpu"').replace(".cuda()", ".cpu()")
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def main():
    device = loading.choose_device()
    from .snippet_inputs import INPUTS, names  # it imports Triton, which must come after the choice

    dropin.load = loading.load  # the same builds as `get_kernel` finds, which are the ones rehearsed
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.chdir(folder)
        # For a model on a GPU, Transformers would fetch its own default kernels from the Hub.
        stack.enter_context(mock.patch("transformers.modeling_utils.kernelize"))
        for name in kernel_names() if device == "cpu" else ():
            stack.enter_context(loading.load(name)._runtime.rehearsal.rehearsing())
        for page in pages():
            scope = {"__name__": "snippet", "dropin": dropin, **names()}
            for number, snippet in enumerate(snippets_of(page, device)):
                with torch.device(device):
                    for inputs in (inputs for call, inputs in INPUTS.items() if call in snippet):
                        scope |= inputs(scope)
                # Triton reads a function's source from its file.
                file = folder / f"{page.parent.name}-{page.stem}-{number}.py"
                file.write_text(snippet)
                exec(compile(snippet, file, "exec"), scope)
                print(page.relative_to(ROOT), number, flush=True)
        if device == "cuda":
            torch.cuda.synchronize()


if __name__ == "__main__":
    main()
