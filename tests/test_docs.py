"""The examples in the README and the manual run as written, and their links lead somewhere."""

import re

import pytest

from tests.processes import REPOSITORY, run_python

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
EPILOGUE = "assert eagerlayout.stats().hidden_convs > 0"


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_examples_run(page, tmp_path):
    pytest.importorskip("torchvision")
    # test_recipes.py runs the rest.
    text = re.sub(r"^## Recipes\n.*?(?=^## |\Z)", "", (REPOSITORY / page).read_text(), flags=re.M | re.S)
    examples = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    run_python("\n".join([*examples, EPILOGUE]), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
