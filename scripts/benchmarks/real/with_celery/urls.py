from django.http import HttpResponse
from django.urls import path

from with_celery.celery import square

urlpatterns = [
    path("", lambda request: HttpResponse("ok")),
    path("<int:number>", lambda request, number: HttpResponse(square.delay(number).get(20))),
]
