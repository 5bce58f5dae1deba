import pytest

from dropin.problem import make_problem


@pytest.fixture(scope="session")
def lean(load_kernel):
    return load_kernel("lean-attention")


@pytest.fixture
def draw(lean, device):
    """Makes a case's `Problem`."""
    return lambda case, number=0: make_problem("lean-attention", case, lean, device, number)


@pytest.fixture
def no_tracing(lean, monkeypatch):
    """Fails a call that takes a registered op."""
    for name in ("decode", "merge"):
        monkeypatch.setattr(getattr(lean, name).op, "ops", None)
