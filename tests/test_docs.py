import re

import pytest

import lossscale as ls
from lossscale.config.curves import CURVES
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run(code):
    names = {"__name__": "snippet"}
    exec(compile(code, "snippet", "exec"), names)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_snippets_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    run("\n".join(blocks(page, "python")))


@pytest.mark.parametrize("diff", blocks(ROOT / "docs" / "training.md", "diff"), ids=["linen", "nnx", "equinox"])
def test_three_changed_lines_train_as_float32_does(diff):
    lines = diff.splitlines()
    before, after = (run("\n".join(line[1:] for line in lines if not line.startswith(sign))) for sign in "+-")
    assert sum(line.startswith("+") for line in lines) == 3
    assert before["loss"] != after["loss"]  # something was narrowed
    assert max(before["loss"], after["loss"]) < 1e-3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        text = (page.parent / (target or page.name)).read_text("utf-8")
        assert not anchor or anchor in [x.lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", text, re.M)]


def test_the_references_are_complete():
    api, config = ((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "configuration.md"))
    assert [name for name in (*ls.__all__, *ls.config.__all__) if f"`{name}" not in api] == []
    assert [key for curve in CURVES.values() for key in curve.keys if f"`{key}`" not in config] == []
