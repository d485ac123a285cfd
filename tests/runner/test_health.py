"""The warm-up and the health check."""

from tests.support.site import until

DJANGO = """
    from django.conf import settings
    from django.http import HttpResponse
    from django.urls import path
    from notes import note

    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["*"],
        SECURE_SSL_REDIRECT=True,
        MIDDLEWARE=["django.middleware.security.SecurityMiddleware"],
    )

    def view(request, status):
        note("seen", request.get_full_path())
        return HttpResponse(status=status)

    urlpatterns = [path("<int:status>", view)]

    from django.core.{0} import get_{0}_application
    application = get_{0}_application()
"""


def test_a_site_that_insists_on_https_is_warmed_and_checked_uncounted(site, interface):
    site.deploy()
    site.write("shop.py", DJANGO.format(interface))
    flags = "--warm-up=/200?a=1", "--warm-up=/404", "--health-path=/204"
    cluster = site.run("shop", *flags, "--forwarded-allow-ips=192.0.2.1", workers=1)
    assert site.notes("seen") == ["/200?a=1", "/404", "/204"]
    cluster.wait_for_log("warm-up GET /404 (Host: localhost) answered 404")
    assert cluster.request("/200", headers={"X-Forwarded-Proto": "https"})[0] == 301
    assert until(lambda: cluster.workers()[0]["requests"]) == 1


def test_a_release_whose_warm_up_fails_is_refused(site):
    cluster = site.run("wsgi", "--warm-up=/first", workers=1)
    site.deploy(2, "def status(path): return 500")
    assert "warm-up GET /first (Host: localhost) answered 500" in str(cluster.try_reload())
    assert cluster.get()["version"] == 1
