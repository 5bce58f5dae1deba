import importlib
import sys
import textwrap

import pytest

from dropin import aliases
from dropin.aliases import PACKAGES, overlay
from dropin.aliases.finder import Finder

FRAMEWORKS = {*PACKAGES, "server"}


@pytest.fixture
def site(load_kernel, monkeypatch, tmp_path):
    """Hides any real frameworks, and gives a function that installs a file. Everything is undone afterwards."""

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in FRAMEWORKS}

    class OnlyFromSite:
        def __init__(self, finder):
            self.finder = finder

        def __getattr__(self, name):
            return getattr(self.finder, name)

        def find_spec(self, name, path, target=None):
            return self.finder.find_spec(name, [str(tmp_path)] if name in FRAMEWORKS else path, target)

    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    load_kernel("nvfp4")  # it adds a finder for old pickles, which must outlast this test
    monkeypatch.setattr(sys, "meta_path", [OnlyFromSite(finder) for finder in sys.meta_path])
    monkeypatch.setattr(aliases, "_FINDER", Finder(PACKAGES))
    monkeypatch.setattr(overlay, "load", load_kernel)
    monkeypatch.setattr(overlay, "ABSENT", {})
    real = forget()
    yield write
    forget()
    sys.modules.update(real)
