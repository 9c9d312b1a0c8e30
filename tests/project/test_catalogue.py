"""The catalogue, the fixtures and the support table stay in step with the registry."""

import re
import runpy

import pytest
from support import CHECKOUT

from ds_gradfix.activation import REGISTRY
from ds_gradfix.verify.fixture import fixtures_of

HEADINGS = ["Symptom", "Cause", "What the patch does", "Cost"]
IDS = [patch.id for _, patch in REGISTRY.all_patches()]


def test_one_page_for_each_patch():
    assert sorted(page.stem for page in (CHECKOUT / "patches").glob("*.md")) == sorted([*IDS, "README"])


@pytest.mark.parametrize(("framework", "patch"), REGISTRY.all_patches(), ids=IDS)
def test_page_and_fixture(framework, patch):
    title, *parts = re.split(r"^## (.+)\n", (CHECKOUT / "patches" / f"{patch.id}.md").read_text(), flags=re.M)
    sections = dict(zip(parts[::2], parts[1::2]))
    assert title.startswith(f"# {patch.id}\n")
    assert [name for name in sections if name not in ("Notes", "Upstream")] == HEADINGS
    assert all(text.strip() for text in sections.values())
    assert (patch.id in {fixture.proves for fixture in fixtures_of(framework)}) == patch.mends


def test_the_generated_docs_are_current(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "ci")
    pages = runpy.run_path(str(CHECKOUT / "ci" / "catalogue.py"))["pages"]()
    assert [page.name for page, text in pages.items() if page.read_text() != text] == [], "run: python ci/catalogue.py"


def test_fixtures_have_unique_names_and_prove_known_patches():
    for framework in REGISTRY.frameworks:
        fixtures = fixtures_of(framework)
        assert len({fixture.name for fixture in fixtures}) == len(fixtures)
        assert {fixture.proves for fixture in fixtures} <= {"", *IDS}


def test_links_between_pages_lead_somewhere():
    for page in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("patches/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
