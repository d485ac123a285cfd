"""Takes docs/dashboard.png, of a real cluster in the middle of a rollout."""

import time

from scripts.pages import DOCS
from tests.support.browser import dashboard
from tests.support.site import Site
from tests.support.traffic import Traffic

with Site() as site:
    cluster = site.run(
        "asgi",
        "--admin=127.0.0.1:0",
        "--name=shop",
        "--pause=2",
        "--health-path=/health",
        workers=4,
    )
    cluster.eval("[cache_sync.save(n, 'x' * 500) and 0 for n in range(5000)]")
    with Traffic(cluster.port, busy=0, pausing=150, path="/"), dashboard(cluster) as page:
        page.set_viewport_size({"width": 1080, "height": 760})
        time.sleep(20)
        site.deploy(2, 'status = lambda path: 503 if path == "/health" else 200')
        cluster.try_reload()
        site.deploy(3)
        cluster.begin_reload()
        page.get_by_text("web 1 runs generation 3").wait_for()
        time.sleep(1)
        page.screenshot(path=DOCS / "dashboard.png", full_page=True)
