"""Workflows in a browser: server-sent events, and the viewer that is built on them."""
