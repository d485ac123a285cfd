"""gunicorn's and uvicorn's own parsers, files, loggers and request hooks, put to work here."""
