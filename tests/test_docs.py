"""The docs' snippets run, their commands exist, and their links and tables hold."""

import re
import shlex
import sys

import pytest

from rollcluster.cli import COMMANDS
from scripts import api, reference
from tests.support.site import COMMAND, ROOT
from tests.test_examples import put

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_readmes_example(site):
    run_readmes_example(site, "README.md")


def run_readmes_example(site, readme):
    site.write("app.py", blocks(readme, "python")[0])
    cluster = site.launch(sys.executable, "app.py", env={"ROLLCLUSTER_PORT": "0"})
    with cluster.connect() as connection:
        put(connection, "/items/a", [1])
    site.execute("curl", "-f", f"localhost:{cluster.port}/reload?wait=1").check_returncode()
    assert cluster.get("/items/a") == [1]


def test_the_readmes_commands(site):
    start, *commands = (
        shlex.split(line, True)[1:] for line in blocks("README.md", "sh")[0].splitlines()
    )
    app = "def application(environ, start): start('200 OK', []); return [b'%d']"
    for version in 1, 2:
        site.write(f"{version}/mysite/wsgi.py", app % version)
    (current := site.path / "current").symlink_to("1")
    cluster = site.launch(COMMAND, *start, "-b127.0.0.1:0", cwd="current")
    current.unlink()
    current.symlink_to("2")
    for words, version in zip(commands, (2, 1, 1, None), strict=True):
        site.cli(*words, cwd="current").check_returncode()
        assert version is None or cluster.get() == version
    assert cluster.wait() == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda p: p.name
)
def test_a_pages_snippets_run_in_a_worker(site, page):
    run_snippets(site, page)


def run_snippets(site, page):
    site.write("rollcluster.toml", "".join(blocks(page, "toml")))
    at_import, in_a_handler = "", []
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)", code):
            site.write(named[1], code)
        elif "rollcluster.call(" in code:
            in_a_handler.append(code)
        else:
            at_import += code
    site.deploy(1, at_import)
    cluster = site.run("wsgi", "--name=shop", workers=1)
    for code in in_a_handler:
        cluster.eval(f"exec({code!r})")
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith(("rollcluster cache", "rollcluster send", "rollcluster service")):
            site.cli("cache", "save", "7", "1", "--id-type=int", "--store=flags")
            site.cli(*shlex.split(line, comments=True)[1:]).check_returncode()
    assert cluster.stop() == 0
    assert "Traceback" not in cluster.log


def test_the_settings_pages_file(site):
    run_settings_file(site, "docs/settings.md")


def run_settings_file(site, page):
    site.write("rollcluster.toml", blocks(page, "toml")[0])
    site.write(".env", "")
    cluster = site.run("wsgi", "--profile=production", workers=None)
    assert len(cluster.workers()) == 8
    assert cluster.eval("dict(rollcluster.conf.database)") == {"host": "db.internal", "port": 5432}


def test_every_command_in_the_docs_has_the_flags_that_they_give_it(site):
    helps = {name: site.cli(name, "--help").stdout for name in COMMANDS}
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    text += (ROOT / "examples/deploy/shop.service").read_text().replace("\\\n", "")
    used = re.findall(r"rollcluster (\w+)([^#\n]*)", text)
    assert len(used) > 15
    for name, rest in used:
        for flag in re.findall(r" (--[a-z-]+)", rest) if name not in ("cache", "service") else ():
            assert flag in helps[name]
    kept = (ROOT / "docs/migrating.md").read_text().partition("| Theirs")[0]
    assert [flag for flag in re.findall(r"`(-[a-z-]+)`", kept) if flag not in helps["run"]] == []


def test_the_api_reference_matches_the_docstrings():
    assert api.PAGE.read_text() == api.text(), "run python -m scripts.api"


def test_the_tables_of_settings_match_their_definition():
    for page, text in reference.pages().items():
        assert page.read_text() == text, "run python -m scripts.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_architecture_page_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", text)) - {"rollcluster/", "tests/"}
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / "rollcluster" / path).exists()] == []
