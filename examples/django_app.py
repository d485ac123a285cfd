"""rollcluster run django_app:application"""

import secrets

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.cache import cache_page

settings.configure(
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    CACHES={"default": {"BACKEND": "rollcluster.contrib.django.Cache"}},
    ROOT_URLCONF=__name__,
)


@cache_page(60)
def lottery(request):
    return JsonResponse({"winner": secrets.token_hex(4)})


urlpatterns = [path("", lottery)]
application = get_wsgi_application()
