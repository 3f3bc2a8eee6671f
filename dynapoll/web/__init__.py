"""The HTTP server that our commands run WSGI apps on."""
