"""A program that follows a released version's docs keeps working."""

import pkgutil
import re

import pytest

import rollcluster
from tests.support import released
from tests.support.site import Site
from tests.test_docs import blocks, run_readmes_example, run_settings_file, run_snippets


@pytest.fixture(params=released.COMMITS)
def docs(request, tmp_path):
    released.extract(request.param, tmp_path, "README.md", "docs")
    return tmp_path / "docs"


def test_its_public_names_exist(docs):
    sections = re.findall(r"^## (rollcluster\S*)\n(.*?)(?=^## )", read(docs, "api"), re.M | re.S)
    missing = [
        f"{module}.{name}"
        for module, text in sections
        for name in re.findall(r"^### `(\w+)", text, re.M)
        if not hasattr(pkgutil.resolve_name(module), name)
    ]
    assert (len(sections), missing) == (4, [])
    exceptions = re.findall(r"^\| `(\w+)` \|", read(docs, "api"), re.M)
    assert "CacheFull" in exceptions
    assert [name for name in exceptions if not hasattr(rollcluster, name)] == []


def test_its_flags_exist(site, docs):
    table = read(docs, "settings").partition("<!-- settings -->")[2]
    names = re.findall(r"`([\w-]+)`", "".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    flags = {name if name[0] == "-" else f"--{name.replace('_', '-')}" for name in names}
    known = set(re.findall(r"-[\w-]+", site.cli("run", "--help").stdout))
    assert len(flags) > 80
    assert flags - known == {"--conf", "--services"}  # tables, which never had a flag


@pytest.mark.thorough
def test_its_programs_run(docs):
    runs = [(run_snippets, page) for page in sorted(docs.glob("*.md")) if blocks(page, "python")]
    runs += [(run_readmes_example, docs.parent / "README.md")]
    runs += [(run_settings_file, docs / "settings.md")]
    for run, page in runs:
        with Site() as site:
            run(site, page)


def read(docs, page):
    return (docs / f"{page}.md").read_text()
