from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

MIDDLEWARE = ["django.middleware.common.CommonMiddleware"]
settings.configure(ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__, MIDDLEWARE=MIDDLEWARE)
urlpatterns = [path("", lambda request: HttpResponse("Hello, world"))]
wsgi = get_wsgi_application()
