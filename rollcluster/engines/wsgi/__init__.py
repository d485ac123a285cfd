"""The WSGI engine."""
