"""The catalogue, the fixtures and the support table stay in step with the registry."""

import re
import runpy
from pathlib import Path

import pytest

from ds_gradfix.activation import REGISTRY
from ds_gradfix.verify.fixture import fixtures_of

ROOT = Path(__file__).resolve().parent.parent
HEADINGS = ["Symptom", "Cause", "What the patch does", "Cost", "Affected releases", "Upstream", "Retirement"]
IDS = [patch.id for _, patch in REGISTRY.all_patches()]


def test_one_page_for_each_patch():
    assert sorted(page.stem for page in (ROOT / "patches").glob("*.md")) == sorted([*IDS, "README"])


@pytest.mark.parametrize(("framework", "patch"), REGISTRY.all_patches(), ids=IDS)
def test_page_and_fixture(framework, patch):
    title, *parts = re.split(r"^## (.+)\n", (ROOT / "patches" / f"{patch.id}.md").read_text(), flags=re.M)
    sections = dict(zip(parts[::2], parts[1::2]))
    assert title.strip() == f"# {patch.id}"
    assert list(sections) == HEADINGS
    assert all(text.strip() for text in sections.values())
    assert (f"`{patch.affected}`" if patch.affected else "every release") in sections["Affected releases"]
    assert all(link in sections["Upstream"] for link in patch.upstream)
    assert patch.fixed_in in sections["Retirement"]
    assert (patch.id in {fixture.proves for fixture in fixtures_of(framework)}) == patch.mends


def test_the_index_is_current():
    index = runpy.run_path(str(ROOT / "ci" / "catalogue.py"))["index"]()
    assert (ROOT / "patches" / "README.md").read_text() == index, "run: python ci/catalogue.py"


def test_fixtures_have_unique_names_and_prove_known_patches():
    for framework in REGISTRY.frameworks:
        fixtures = fixtures_of(framework)
        assert len({fixture.name for fixture in fixtures}) == len(fixtures)
        assert {fixture.proves for fixture in fixtures} <= {"", *IDS}


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("patches/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
