"""The WSGI engine on greenlets."""
