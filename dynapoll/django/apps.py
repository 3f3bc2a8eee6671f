"""The Django app, which reads and checks ``settings.DYNAPOLL``. It starts no polling."""

from collections.abc import Mapping
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks

from dynapoll._util.text import quoted
from dynapoll.config import loader
from dynapoll.errors import ConfigError

_ORIGIN = "settings.DYNAPOLL"


class DynapollConfig(AppConfig):
    name = "dynapoll.django"
    label = "dynapoll"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # This can't wait for ready(), because another app's ready() may run first and use dynapoll.
        if _layer not in loader.host_layers:
            loader.host_layers.append(_layer)

    def ready(self) -> None:
        checks.register(check_settings, "dynapoll")


def _layer() -> loader.Layer:
    given = getattr(settings, "DYNAPOLL", {})
    if not isinstance(given, Mapping):
        raise ConfigError(f"{_ORIGIN} must be a dict of settings, not {quoted(given)}.")
    return _ORIGIN, given


def check_settings(**_: Any) -> list[checks.CheckMessage]:
    """Reports each bad entry in ``settings.DYNAPOLL``, or else the first fault elsewhere."""
    faults = []
    try:
        for name, value in _layer()[1].items():
            try:
                loader.read_written({name: value}, _ORIGIN)
            except ConfigError as error:
                faults.append(error)
        if not faults:
            loader.load_config()
    except ConfigError as error:
        faults.append(error)
    return [checks.Error(str(fault), id="dynapoll.E001") for fault in faults]
