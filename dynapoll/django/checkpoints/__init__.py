"""The app that holds the tables of ``DatabaseCheckpoint``. Add it to ``INSTALLED_APPS``."""
