"""Subclasses waitress's server, to limit connections, resize its thread pool and stop promptly."""

import contextlib
import errno
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from wsgiref.types import WSGIApplication

from waitress import wasyncore
from waitress.server import TcpWSGIServer
from waitress.task import ThreadedTaskDispatcher

from dynapoll._util.text import printable
from dynapoll.changes.model import MAX_CHANGE_BYTES
from dynapoll.changes.waitress_adapter.capacity import THREADS, Capacity
from dynapoll.changes.waitress_adapter.connection import ClientConnection
from dynapoll.errors import ConfigError

logger = logging.getLogger("dynapoll")

# How often each connection's time limits are checked, and so how exact those limits are.
CHECK_SECONDS = 1.0
# How long responses under way get to finish, once the server is told to stop.
STOP_SECONDS = 0.8
# The least time between warnings. A full server fills again each time a connection closes.
_WARNING_SECONDS = 60
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, or raises ``ConfigError``. A ``port`` of 0 picks a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Can't listen on {printable(host)}:{port}: {printable(str(error))}. "
            "Choose another --host or --port."
        ) from error


class Server(TcpWSGIServer):
    """Serves ``app`` once, through ``run()`` or ``running()``, and then closes ``listener``.

    An app that holds a request must do so inside ``with environ["dynapoll.parked"]() as hung_up``,
    and must hold no more than ``capacity.parked`` at once. ``on_stop()`` must make every held
    request end, and must not block.
    """

    channel_class = ClientConnection

    effective_port: str
    active_channels: Any  # Every connection, parked or not, by its descriptor.
    trigger: Any
    _map: Any

    def __init__(
        self,
        app: WSGIApplication,
        listener: socket.socket,
        capacity: Capacity,
        on_stop: Callable[[], object] | None = None,
    ) -> None:
        self._capacity = capacity
        self._on_stop = on_stop
        self._stopping = False
        self._ended = threading.Event()
        self._out_of_resources = False
        self._next_warning = 0.0
        self._pool_lock = threading.Lock()  # Guards _parked and _pool_size.
        self._parked: set[ClientConnection] = set()
        self._pool_size = 0
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of each busy moment.
        # waitress buffers a whole body before the app can refuse it. The margin is for chunking.
        settings: Any = {"sockets": [listener], "max_request_body_size": 2 * MAX_CHANGE_BYTES}
        super().__init__(
            app,
            _sock=listener,
            sockinfo=(listener.family, listener.type, listener.proto, listener.getsockname()),
            bind_socket=False,
            dispatcher=ThreadedTaskDispatcher(),
            **settings,
        )

    def run(self) -> None:
        # The loop has its own thread, so that the interrupt can't land halfway through a send.
        with contextlib.suppress(KeyboardInterrupt), self.running():
            while not self._ended.wait(0.1):  # A wait without an end may miss a signal.
                pass
            raise RuntimeError("The server's loop failed.")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Serves on other threads for the length of the block, and then stops."""
        threading.Thread(target=self._serve, name="dynapoll-http", daemon=True).start()
        try:
            yield
        finally:
            self._stopping = True
            self.pull_trigger()
            self._ended.wait()
            # The trigger is the pipe that wakes the loop. A request that is stuck in the app will
            # write to it on returning, so it stays open while any thread is left.
            if not self.task_dispatcher.threads:
                self.trigger.close()

    @contextlib.contextmanager
    def replacing_thread(self, connection: ClientConnection) -> Iterator[None]:
        """Keeps an extra thread in the pool for the block, while ``connection`` occupies one."""
        with self._pool_lock:
            self._parked.add(connection)
        try:
            # Shrinking is left to the next check: most long polls come straight back.
            self._fit_pool(shrink=False)
            yield
        finally:
            with self._pool_lock:
                self._parked.remove(connection)

    def readable(self) -> bool:
        """Returns whether to accept a connection. Other clients wait in the listener's backlog."""
        if len(self.active_channels) >= self._capacity.connections:
            self._warn(f"All {self._capacity.connections} connections are in use")
            return False
        return not self._out_of_resources

    def accept(self) -> Any:
        try:
            return super().accept()
        except OSError as error:
            if error.errno not in _OUT_OF_RESOURCES:
                raise
            self._out_of_resources = True  # Until the next check. Trying at once would spin.
            self._warn(f"Can't accept a connection ({error.strerror})")
            return None

    def _warn(self, problem: str) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            logger.warning("%s, so new clients have to wait.", problem)

    def _serve(self) -> None:
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._ended.set)
            afterwards.callback(self._stop)
            while not self._stopping:
                # Clients are charged the nominal interval and not the time by the clock, so that
                # none is dropped because this process was suspended.
                for connection in list(self.active_channels.values()):
                    connection.check(CHECK_SECONDS)
                self._fit_pool(shrink=True)
                self._out_of_resources = False
                next_check = time.monotonic() + CHECK_SECONDS
                while not self._stopping and (left := next_check - time.monotonic()) > 0:
                    self._turn(left)

    def _turn(self, seconds: float) -> None:
        # waitress rounds down to a millisecond, and would spin through the last one.
        wasyncore.loop(seconds + 0.001, use_poll=True, map=self._map, count=1)

    def _fit_pool(self, *, shrink: bool) -> None:
        with self._pool_lock:
            size = THREADS + len(self._parked)
            if not self._stopping and (shrink or size > self._pool_size):
                self.task_dispatcher.set_thread_count(size)
                self._pool_size = size

    def _stop(self) -> None:
        """Stops accepting, gives responses under way a moment to finish, and closes everything."""
        deadline = time.monotonic() + STOP_SECONDS
        with self._pool_lock:  # No thread is started after this.
            self._stopping = True
        # This closes only the listener. self.close() would also close the trigger, still in use.
        wasyncore.dispatcher.close(self)
        try:
            if self._on_stop:
                self._on_stop()
            while (left := deadline - time.monotonic()) > 0:
                for connection in list(self.active_channels.values()):
                    if not connection.busy:
                        connection.handle_close()
                if not self.active_channels:
                    break
                self._turn(left)
        finally:
            for connection in list(self.active_channels.values()):
                connection.handle_close()
            threads_may_take: Any = max(0.1, deadline - time.monotonic())
            self.task_dispatcher.shutdown(timeout=threads_may_take)
