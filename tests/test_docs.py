"""The docs' snippets run."""

import pytest

from .harness.processes import output_of
from .harness.snippets import pages


@pytest.mark.slow
def test_every_snippet_runs():
    ran = output_of("-m", "tests.harness.snippets").splitlines()
    assert len([line for line in ran if ".md " in line]) == sum(page.read_text().count("```python") for page in pages())
