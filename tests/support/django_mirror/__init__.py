"""A Django project of one app, which mirrors a table into a model."""
