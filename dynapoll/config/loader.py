"""Merges the sources of settings into one ``Config``.

For each setting, the first of these sources that sets it wins:

- the arguments of the call
- ``configure()``
- a host framework's settings, such as Django's ``settings.DYNAPOLL``
- an environment variable, named ``DYNAPOLL_`` and then the setting's name
- the JSON file (see ``files.py``)

The settings from one source are called a *layer*. Nothing is cached, so every load reads the
environment and the file again. An error names the source in which the wrong value was found.
"""

import difflib
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import attrs

from dynapoll._util.text import printable
from dynapoll.config import values
from dynapoll.config.files import file_layers
from dynapoll.config.parts import Connection
from dynapoll.config.settings import SETTINGS, Config, parse, unknown_setting
from dynapoll.errors import ConfigError

# The name of a source of settings, as error messages give it, and the settings that it has.
Layer = tuple[str, Mapping[str, Any]]

_PREFIX = "DYNAPOLL_"
# Variables that dynapoll reads, but that aren't settings.
_OTHER_VARIABLES = {"DYNAPOLL_CONFIG", "DYNAPOLL_API_KEY"}
# For a service named like "dynapoll-table", Kubernetes sets variables that start with our prefix
# and end like this. They must not be taken for misspelt settings.
_KUBERNETES_SUFFIX = re.compile(
    r"_(SERVICE_HOST|SERVICE_PORT_.+|PORT|PORT_\d+_(TCP|UDP|SCTP)(_.+)?)$"
)
# How similar a name must be to a setting's, by difflib's ratio, to count as a typo. It has to be
# above 0.71, or DYNAPOLL_VERSION would be taken for a misspelt DYNAPOLL_SESSION.
_TYPO_LIKENESS = 0.75
# For these settings, None means "off". For the others it means "not set in this source".
_MAY_BE_OFF = {"max_interval", "sweep_every", "idle_timeout"}

# The settings that have been given to configure(), already parsed.
configured: dict[str, Any] = {}
# A framework such as Django adds a function here, which is called for its settings at each load.
host_layers: list[Callable[[], Layer]] = []


def configure(**settings: Any) -> None:
    """Sets settings for this whole process, as in ``configure(table_name="orders")``.

    They override Django's settings, the environment and the config file, and only a call's own
    arguments override them. Calls add up, and a call with no arguments forgets them all.

    A poller that you made earlier keeps the settings that it has. The exception is the shared
    service from ``get_polling_service``, which takes the new ones at its next start.

    Raises ``ConfigError`` for an unknown name or a wrong value.
    """
    if settings:
        configured.update(_parse_layer(settings, "configure()"))
    else:
        configured.clear()


def load_config(**settings: Any) -> Config:
    """Returns a ``Config`` of the settings in force, with these arguments overriding them.

    The settings in force come from ``configure``, Django's settings, the environment and the config
    file, in that order of priority. Raises ``ConfigError`` for an unknown name or a wrong value,
    and says where it was found.
    """
    return _load(SETTINGS, settings)


def load_connection(**settings: Any) -> Connection:
    """Returns only the settings that say how to reach DynamoDB.

    This is for code that uses a table of its own, such as a checkpoint store. Wrong values of other
    settings in the environment or the file are ignored, since they don't affect that code.
    """
    return Connection.of(_load(attrs.fields_dict(Connection), settings))


def load_tables_connection(**settings: Any) -> Connection:
    """Does as ``load_connection``, but takes the region from the table's ARN, if it is one."""
    return Connection.of(_load({*attrs.fields_dict(Connection), "table_name"}, settings))


def _load(wanted: Container[str], arguments: Mapping[str, Any]) -> Config:
    merged: dict[str, Any] = {}
    for origin, layer in _written_layers(wanted):
        merged |= read_written(layer, origin, wanted)
    merged |= configured | _parse_layer(arguments, "the arguments")
    return Config(**{name: value for name, value in merged.items() if name in wanted})


def resolve(config: Config | None, settings: Mapping[str, Any]) -> Config:
    """Returns the ``Config`` that a public function's ``config=None, **settings`` stand for."""
    if config is None:
        return load_config(**settings)
    if not isinstance(config, Config):
        raise ConfigError(
            f"config must come from load_config() or Config(), not {values.shown(config)}."
        )
    return attrs.evolve(config, **_parse_layer(settings, "the arguments")) if settings else config


def _written_layers(wanted: Container[str]) -> Iterator[Layer]:
    """Yields the layers from the file, the environment and the host, lowest priority first.

    Other programs may set variables with our prefix. So an unknown variable is an error only if it
    looks like a mistake for one of ours.
    """
    yield from file_layers()
    for variable in list(os.environ):
        if variable.startswith(_PREFIX) and variable not in _OTHER_VARIABLES:
            written = variable.removeprefix(_PREFIX)
            origin = f"the environment variable {printable(variable)}"
            if (name := _normalise(written)) in SETTINGS:
                if values.has_debris(typed := os.environ.get(variable, "")) and name in wanted:
                    raise ConfigError(
                        f"The value of {origin} has a comment or a lone quote in it. Remove that "
                        "or, if it is part of the value, put the whole value in quotes."
                    )
                yield origin, {written: values.unquoted(typed)}
            elif not _KUBERNETES_SUFFIX.search(variable) and (meant := _name_meant_by(name)):
                raise unknown_setting(written, origin, meant)
    for host_layer in host_layers:
        yield host_layer()


def _name_meant_by(name: str) -> str | None:
    """The name may be misspelt, cut short (``table``) or added to (``region_name``)."""
    known = {setting: setting for setting in SETTINGS}
    known |= {_normalise(variable.removeprefix(_PREFIX)): variable for variable in _OTHER_VARIABLES}
    close = difflib.get_close_matches(name, known, n=1, cutoff=_TYPO_LIKENESS)
    close += (ours for ours in known if ours.startswith(f"{name}_") or name.startswith(f"{ours}_"))
    return known[close[0]] if close else None


def _normalise(written: object) -> str:
    return str(written).strip().lower().replace("-", "_")


def read_written(
    layer: Mapping[str, Any], origin: str, wanted: Container[str] = SETTINGS
) -> dict[str, Any]:
    """Parses a layer that a person wrote: names may have capitals and hyphens, or no value."""
    normalised = {}
    for written, value in layer.items():
        name = _normalise(written)
        if name not in SETTINGS:
            raise unknown_setting(str(written), origin)
        if name in normalised:
            raise ConfigError(f"{name} is set twice in {origin}, in two spellings. Keep one.")
        if name in wanted and not (isinstance(value, str) and not value.strip()):
            normalised[name] = value
    return _parse_layer(normalised, origin)


def _parse_layer(layer: Mapping[str, Any], origin: str) -> dict[str, Any]:
    return {
        name: parse(name, value, origin)
        for name, value in layer.items()
        if value is not None or name in _MAY_BE_OFF or name not in SETTINGS
    }
