import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "with_celery.settings")
app = Celery("with_celery")
app.config_from_object("django.conf:settings", namespace="CELERY")


@app.task
def square(number):
    return number * number
