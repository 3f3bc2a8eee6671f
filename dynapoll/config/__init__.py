"""dynapoll's settings: what they are, and where their values come from."""

from dynapoll.config.loader import configure, load_config
from dynapoll.config.settings import Config

__all__ = ["Config", "configure", "load_config"]
