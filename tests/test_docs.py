"""The reference pages are complete, and the project's own files agree with each other."""

import re
from pathlib import Path

import pytest

from batchline.codecs.native.errors import STATUS
from batchline.core.config.version_config import Batching, Example, VersionConfig
from batchline.core.data.signature import TensorSpec
from inference.observability.metrics import exposition

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *(ROOT / f"{name}.md" for name in ("CHANGELOG", "CONTRIBUTING", "SECURITY")),
]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def reference(name):
    return (ROOT / "docs" / "reference" / f"{name}.md").read_text()


def test_the_settings_page_lists_exactly_the_settings():
    source = (ROOT / "batchline" / "settings.py").read_text()
    read = set(
        re.findall(
            r'_(?:text|list|count\w*|choice|flag|caps|secrets|networks|pool\w+)\(\s*"([A-Z_]+)"',
            source,
        )
    )
    listed = set(re.findall(r"BATCHLINE_([A-Z_]+)", reference("settings")))
    assert listed == read | {"HOME", "URL", "API_KEY"}


def test_the_api_page_lists_every_error_code_with_its_status():
    listed = re.findall(r"^\| `(\w+)` \| (\d{3}) \|", reference("api"), re.MULTILINE)
    assert {code: int(status) for code, status in listed} == STATUS


def test_the_config_page_names_every_key():
    keys = {
        key
        for kind in (VersionConfig, Batching, Example, TensorSpec)
        for key in kind.__struct_fields__
    }
    assert (
        keys - set(re.findall(r"\w+", " ".join(re.findall("`+[^`]+`+", reference("config")))))
        == set()
    )


def test_the_metrics_page_lists_every_metric_with_its_type(db, redis_client):
    served = re.findall(r"^# TYPE (\w+) (\w+)", exposition(lambda _: True).decode(), re.MULTILINE)
    listed = re.findall(r"^\| `(\w+)` \| (\w+) \|", reference("metrics"), re.MULTILINE)
    assert sorted(listed) == sorted(served)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_design_names_only_files_that_exist_and_maps_every_package():
    design = (ROOT / "docs/design.md").read_text()
    named = re.findall(r"`((?:batchline|registry|inference|workers)/[\w./]*)`", design)
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []
    mapped, top = set(), ""
    for indent, folder in re.findall(r"^(  )?(\w+)/ ", design, re.MULTILINE):
        top = top if indent else folder
        mapped |= {f"{top}/{folder}"} if indent else set()
    packages = {
        str(file.parent.relative_to(ROOT))
        for top in ("batchline", "registry", "inference", "workers")
        for file in (ROOT / top).glob("*/__init__.py")
    }
    djangos = {"inference/models", "migrations", "templatetags"}
    assert mapped == {each for each in packages if not each.endswith(tuple(djangos))}
