"""Celery's layout for Django, in which the package makes the Celery app before Django loads."""

from with_celery.celery import app as app
