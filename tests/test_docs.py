import re

import pytest
from commands import ROOT

from defenselab.registries import ATTACKS, DEFENSES, OBJECTIVES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(?!# \w+\.py)(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_examples_run(page):
    for example in EXAMPLES[page]:
        assert "assert " in example
        if "import torch" in example:
            pytest.importorskip("torch")
        exec(example, {})


@pytest.mark.parametrize(
    "page, names",
    [("attacks", ATTACKS), ("filters", set(DEFENSES) - {"none"}), ("training", OBJECTIVES)],
)
def test_every_choice_is_documented(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_links_resolve():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
