import os

SECRET_KEY = "only for the benchmark"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "with_celery.urls"
CELERY_BROKER_URL = f"redis+socket://{os.environ['REDIS']}"
CELERY_RESULT_BACKEND = "rpc://"  # answers go to a queue that is named by the caller's random id
