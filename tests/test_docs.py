import re
import runpy
from pathlib import Path

from adacal_jax import methods

ROOT = Path(__file__).parents[1]


def test_the_tables_of_results_are_those_of_the_csv():
    maker, runs = runpy.run_path(f"{ROOT}/docs/make_results.py"), (ROOT / "docs/results.csv").read_text()
    for page in maker["PAGES"]:
        assert maker["with_tables"](page.read_text(), runs) == page.read_text()


def test_the_api_reference_is_that_of_the_docstrings():
    page = runpy.run_path(f"{ROOT}/docs/make_api.py")["page"]()
    assert page == (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_every_method_is_documented():
    assert [
        name for name in methods.METHODS if f"`{name}`" not in (ROOT / "docs/methods.md").read_text()
    ] == []


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                    page,
                    anchor,
                )
