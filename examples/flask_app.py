"""rollcluster run flask_app:app (it also works under `flask --app flask_app run`)"""

from flask import Flask

from rollcluster import cache_sync

app = Flask(__name__)


@app.get("/")
def visit():
    return {"visits": cache_sync.incr("visits")}
