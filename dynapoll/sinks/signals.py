"""Provides the blinker signal that holds a poller's callbacks, which blinker calls *receivers*.

A poller needs more than a plain ``blinker.Signal`` gives: receivers must be called in a fixed
order, any thread may connect one during a delivery, and the poller must learn when they come and
go, since it delivers only while someone listens.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Generator, Hashable
from typing import Any, TypeVar

import blinker

from dynapoll._util.calling import check_callback
from dynapoll._util.fork import ForkSafeLock
from dynapoll.run.takers import Taker

F = TypeVar("F", bound=Callable[..., Any])


def _identify(receiver: object) -> Hashable:
    """Returns a value that identifies a receiver without keeping it alive."""
    # Each look-up of a bound method makes a new object, so the method's own id is no use.
    if inspect.ismethod(receiver):
        return id(receiver.__func__), id(receiver.__self__)
    return id(receiver)


def name_of_callback(callback: object) -> str | None:
    """Returns its module and qualified name, or ``None`` if those don't say which it is."""
    module, name = (getattr(callback, part, None) for part in ("__module__", "__qualname__"))
    is_named = isinstance(module, str) and isinstance(name, str) and not name.endswith("<lambda>")
    return f"{module}.{name}" if is_named else None


def _nothing() -> None:
    pass


class PollerSignal(blinker.Signal):
    """A blinker signal that calls its receivers in the order in which they connected.

    Any thread may connect or disconnect a receiver at any time. One that is disconnected during a
    delivery isn't called afterwards.

    ``receivers`` maps a *key*, which identifies a receiver and its *sender* (the poller that it
    listens to), to a function that returns the receiver, or ``None`` once that has been garbage
    collected.

    A receiver may ask for only certain *topics*, which are a table's partition keys. Delivering an
    event takes no time for the receivers of other topics.
    """

    def __init__(
        self,
        doc: str,
        on_change: Callable[[], None] = _nothing,
        on_disconnect: Callable[[], None] = _nothing,
    ) -> None:
        """``on_change`` hears of a connection or a garbage collection, and mustn't block."""
        super().__init__(doc)
        self._on_change = on_change
        self._on_disconnect = on_disconnect
        # The keys of the receivers that want every topic, each with its place in the calling order.
        # Each change to this is a single dict operation, so it needs no lock.
        self._for_all: dict[Any, int] = {}
        # The same for each topic that some receiver has asked for.
        self.by_topic: dict[Hashable, dict[Any, int]] = {}
        # The receivers that take batches, in order. They are in neither of those.
        self.for_batches: dict[Any, None] = {}
        # Each receiver's taker by its key, and the taker that has each name, or None if several.
        self.takers: dict[Any, Taker] = {}
        self._named: dict[str, Taker | None] = {}
        # Guards adding a name, and adding or dropping a topic. Readers don't take it.
        self._topics_lock = ForkSafeLock()
        self._places = itertools.count()
        # Replaced by a new object whenever a receiver connects. See ``keys_for``.
        self.version = object()

    def connect(self, receiver: F, sender: Any = blinker.ANY, weak: bool = True) -> F:
        """Connects ``receiver``, and returns it. Raises ``TypeError`` for an ``async def``.

        As in blinker, only a weak reference is kept by default. So a lambda or a local function is
        disconnected as soon as nothing else refers to it, unless you pass ``weak=False``.
        """
        check_callback(receiver)
        key = (_identify(receiver), id(sender))

        def collected(reference: object) -> None:
            if self.receivers.get(key) is reference:
                self._drop(key)
                self._on_change()

        if key not in self.takers:
            self._enrol(key, Taker(name_of_callback(receiver)))
        if not weak:
            self.receivers[key] = lambda: receiver
        elif inspect.ismethod(receiver):
            self.receivers[key] = weakref.WeakMethod(receiver, collected)
        else:
            self.receivers[key] = weakref.ref(receiver, collected)
        self._for_all.setdefault(key, next(self._places))
        self._announce(receiver, sender, weak)
        return receiver

    def disconnect(self, receiver: Callable[..., Any], sender: Any = blinker.ANY) -> None:
        """Disconnects ``receiver`` from ``sender``, or by default from every sender."""
        identity = _identify(receiver)
        if sender is blinker.ANY:
            keys = [key for key in self._for_all.copy() if key[0] == identity]
        else:
            keys = [(identity, id(sender))]
        self._take_off(receiver, sender, keys)

    def attach(
        self,
        receiver: Callable[..., Any],
        topics: Collection[Hashable] = (),
        for_batches: bool = False,
    ) -> Callable[[], None]:
        """Connects a receiver with a strong reference, and returns a function to disconnect it."""
        key, place = (id(receiver), id(blinker.ANY)), next(self._places)
        if isinstance(receiver, Taker):
            self._enrol(key, receiver)
        self.receivers[key] = lambda: receiver
        with self._topics_lock:
            if for_batches:
                self.for_batches[receiver] = None
            elif not topics:
                self._for_all[key] = place
            else:
                for topic in topics:
                    self.by_topic.setdefault(topic, {})[key] = place
        self._announce(receiver, blinker.ANY, False)
        return lambda: self.detach(receiver, topics)

    def detach(self, receiver: Callable[..., Any], topics: Collection[Hashable]) -> None:
        """Undoes ``attach``. Unlike ``disconnect``, it doesn't search through all the receivers."""
        if (key := (id(receiver), id(blinker.ANY))) not in self.receivers:
            return
        with self._topics_lock:
            for topic in topics:
                if (keys := self.by_topic.get(topic)) is not None:
                    keys.pop(key, None)
                    if not keys:
                        del self.by_topic[topic]
        self._take_off(receiver, blinker.ANY, [key])

    def receiver(self, key: Any) -> Any:
        """Returns the receiver that has this key, or ``None`` if it has left."""
        return self.receivers.get(key, _nothing)()

    def clear(self) -> None:
        """Disconnects every receiver, without calling ``on_disconnect``."""
        for keys in (self.receivers, self.takers, self._for_all, self.by_topic, self.for_batches):
            keys.clear()

    def receivers_for(
        self, sender: Any, topic: Hashable = None
    ) -> Generator[Callable[..., Any], None, None]:
        """Yields the receivers for this sender and topic, in the order in which they connected.

        Each is looked up as its turn comes, so one that has just been disconnected is skipped.
        """
        for key in self.keys_for(sender, topic):
            if (receiver := self.receiver(key)) is not None:
                yield receiver

    def keys_for(self, sender: Any, topic: Hashable = None) -> list[Any]:
        """Returns the keys of the receivers for this sender and topic, in the order they connected.

        The list can be cached until ``version`` changes, though it may still name receivers that
        have left. A receiver that is connected both for this sender and for any is listed once.
        """
        anyone = id(blinker.ANY)
        keys: Any = self._for_all.copy()
        if topic is not None and (wanting := self.by_topic.get(topic)):
            places = keys | wanting
            keys = sorted(places, key=places.__getitem__) if keys else places
        return [
            key
            for key in keys
            if key[1] == anyone or (key[1] == id(sender) and (key[0], anyone) not in self.receivers)
        ]

    def has_receivers_for(self, sender: Any) -> bool:
        """Returns whether any receiver is connected for this sender, whatever its topics."""
        if self.by_topic or self.for_batches:
            return True
        return next(self.receivers_for(sender), None) is not None

    def has_plain_receivers(self) -> bool:
        return bool(self._for_all or self.by_topic)

    def _enrol(self, key: Any, taker: Taker) -> None:
        """A name that was ever shared stays unusable, since a record of it could be either's."""
        with self._topics_lock:
            if (name := taker.name) and (other := self._named.setdefault(name, taker)) is not taker:
                self._named[name] = taker.name = None
                if other is not None:
                    other.name = None
            self.takers[key] = taker

    def _announce(self, receiver: Callable[..., Any], sender: Any, weak: bool) -> None:
        self.version = object()
        self._on_change()
        self.receiver_connected.send(self, receiver=receiver, sender=sender, weak=weak)

    def _drop(self, key: Any) -> bool:
        self._for_all.pop(key, None)
        if (taker := self.takers.pop(key, None)) is not None:
            self.for_batches.pop(taker, None)
            if taker.name is not None:
                self._named.pop(taker.name, None)
        return self.receivers.pop(key, None) is not None

    def _take_off(self, receiver: Callable[..., Any], sender: Any, keys: list[Any]) -> None:
        if any([self._drop(key) for key in keys]):  # noqa: C419 - drop them all
            self._on_disconnect()
        self.receiver_disconnected.send(self, receiver=receiver, sender=sender)
