"""The README and docs/: their samples run, their links lead somewhere, and nothing is left out."""

import importlib.util
import re

import pytest

import k2grad
from support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def samples(page):
    """The page's Python, with the page's own line numbers."""
    text, code = read(page), ""
    for block in _FENCED.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def prose(page):
    return _FENCED.sub("", read(page))


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path, monkeypatch):
    if page.name == "toolkits.md":
        pytest.skip("tests/toolkits runs each of its samples, where that toolkit is installed")
    code = samples(page)
    if re.search(r"(import|from) lhotse", code) and not importlib.util.find_spec("lhotse"):
        pytest.skip("its samples need lhotse")
    # As in a clone, but what a sample writes is thrown away.
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, str(page), "exec"), {"__name__": "sample"})
    finally:
        k2grad.unpatch()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and not anchor.startswith("k2grad."):  # mkdocs makes and checks those
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_has_a_sample_and_lists_every_page():
    assert samples(README)
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in read(README)] == []


@pytest.mark.parametrize("page", ["api.md", "reference.md"])
def test_the_page_has_every_public_name(page):
    modules = (
        k2grad,
        k2grad.decoding,
        k2grad.lhotse,
        k2grad.library,
        k2grad.nn,
        k2grad.nn.functional,
    )
    names = {f"{m.__name__}.{n}" for m in modules for n in m.__all__ if callable(getattr(m, n))}
    assert names - set(re.findall(r"k2grad\.[\w.]+", read(ROOT / "docs" / page))) == set()
