"""Calls the user's functions, and notices when one returns without having run.

Calling an ``async def`` or a generator function only makes an object. To take that for success
would pass over an event that nobody had handled.
"""

import inspect
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from dynapoll._util.text import quoted

T = TypeVar("T")

_CURE = (
    "dynapoll neither awaits nor iterates, so use a plain function. It can wait for async code "
    "with asyncio.run(...), or asyncio.run_coroutine_threadsafe(..., loop).result()."
)


def check_callback(callback: object) -> None:
    """Raises ``TypeError`` unless calling ``callback`` would run its code."""
    if not callable(callback):
        raise TypeError(f"A receiver must be callable, not {quoted(callback)}.")
    kinds = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
    if any(is_kind(f) for is_kind in kinds for f in (callback, type(callback).__call__)):
        raise TypeError(f"A receiver can't be an 'async def' or a generator function. {_CURE}")


def check_result(result: T) -> T:
    """Returns what a user's function returned, or raises ``TypeError`` if that has yet to run."""
    if isinstance(result, CoroutineType):
        result.close()  # Or Python would also warn that it was never awaited.
        raise TypeError(f"The function returned a coroutine, whose code has not run. {_CURE}")
    if isinstance(result, GeneratorType | AsyncGeneratorType):
        raise TypeError(f"The function returned a generator, whose code has not run. {_CURE}")
    return result


def call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls a user's function, and returns its result through ``check_result``."""
    return check_result(function(*args, **kwargs))
