from flask import Flask

wsgi = Flask(__name__)


@wsgi.get("/")
def page():
    return "Hello, world"
