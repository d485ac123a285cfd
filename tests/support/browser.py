import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium(*flags):
    options = {
        "executable_path": shutil.which("chromium"),
        "args": ["--disable-background-networking", *flags],
    }
    with sync_playwright() as playwright, closing(playwright.chromium.launch(**options)) as browser:
        yield browser


@contextmanager
def dashboard(browser, cluster, **options):
    """The cluster's dashboard in a new window. An error in its script fails the caller."""
    token = cluster.control.get("/token")["token"]
    errors = []
    with closing(browser.new_context(**options)) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(cluster.status()["admin"].replace("://", f"://operator:{token}@"))
        yield page
    assert errors == []
