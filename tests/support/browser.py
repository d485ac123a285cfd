import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def dashboard(cluster):
    """The cluster's dashboard, open in Chromium. An error in its script fails the caller."""
    options = {
        "executable_path": shutil.which("chromium"),
        "args": ["--disable-background-networking"],
    }
    login = {"username": "", "password": cluster.control.get("/token")["token"]}
    errors = []
    with sync_playwright() as playwright, closing(playwright.chromium.launch(**options)) as browser:
        page = browser.new_context(http_credentials=login).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(cluster.status()["admin"])
        yield page
    assert errors == []
