"""The reader of frameworks' sources finds a call however the function got there."""

import uuid

import pytest

from tests.frameworks.calls import calls_to, is_defined, unbound_calls

CALLERS = {
    "import": "from PACKAGE.ops import decode\ndecode(1, new=2)",
    "renamed": "def f():\n    from .ops import decode as run\n    run(1, new=2)",
    "module": "from . import ops\nops.decode(1, new=2)",
    "dotted": "import PACKAGE.ops\nPACKAGE.ops.decode(1, new=2)",
    "star": "from .ops import *\ndecode(1, new=2)",
    "re-export": "from PACKAGE import exported\nexported(1, new=2)",
    "partial": "from functools import partial\nfrom .ops import decode\npartial(decode, new=2)",
    "attribute": "from .ops import decode\ndef f(a):\n    a.run(1, new=2)\ndef g(a):\n    a.run = wrap(decode)",
    "literal": "from .ops import decode\nextra = {'new': 2} if flag else {}\ndecode(1, **extra)",
    "item": "from .ops import decode\nextra = {}\nextra['new'] = 2\ndecode(1, **extra)",
    "update": "from .ops import decode\nextra = dict()\nextra.update(new=2)\ndecode(1, **extra)",
}


@pytest.fixture
def framework(tmp_path, monkeypatch):
    def write(caller):
        name = f"framework_{uuid.uuid4().hex}"
        (tmp_path / name).mkdir()
        files = {"__init__": "from .ops import decode as exported", "ops": "def decode(q, new): ...", "caller": caller}
        for module, text in files.items():
            (tmp_path / name / f"{module}.py").write_text(text.replace("PACKAGE", name))
        monkeypatch.syspath_prepend(tmp_path)
        return name

    return write


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_a_keyword_that_we_lack_is_found(framework, caller):
    name = framework(caller)
    assert unbound_calls(name, {f"{name}.ops.decode": lambda q, new: None}) == []
    [why] = unbound_calls(name, {f"{name}.ops.decode": lambda q, **others: None})
    assert "caller.py" in why and "'new'" in why


def test_too_few_and_too_many_arguments_are_found(framework):
    name = framework("from .ops import decode\ndecode()\ndecode(1, 2)\ndecode(1)\ndecode(*all)")
    assert len(unbound_calls(name, {f"{name}.ops.decode": lambda q: None})) == 2


def test_another_function_of_the_same_name_is_passed_over(framework):
    name = framework("from .ops import decode\ndef f():\n    from other import decode\n    decode(1)\ntext.decode()")
    assert calls_to(name, [f"{name}.ops.decode"]) == []


def test_a_misspelt_path_is_not_defined(framework):
    name = framework("")
    assert is_defined(f"{name}.ops.decode") and is_defined(f"{name}.exported")
    assert not is_defined(f"{name}.opps.decode") and not is_defined(f"{name}.ops.decoed")
