"""Shows workflows in a browser.

``stream`` sends one workflow as server-sent events, for any web application. ``viewer`` is the
app behind ``dynapoll ui``, which is built on that and on ``server``. Its page is in ``static/``.
"""
