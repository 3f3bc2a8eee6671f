"""The process that ``forked.py`` starts. It does its imports once, and then forks on request."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import time
import types

_PACKAGES = [
    *(f"dynapoll.{name}" for name in ("cli", "mirror", "streams", "workflows")),
    *("django.core.management", "django.db.migrations", "django.db.backends.sqlite3"),
    "django.test",
]
_status = 1


def _warm_up():
    import boto3

    from tests.support import thrift

    thrift.apply()
    for package in _PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            with contextlib.suppress(ImportError):  # The tests that need it will skip.
                importlib.import_module(f"{package}.{module.name}")
    for module in "dynapoll.django.command", "pytest", "hypothesis":
        importlib.import_module(module)
    session = boto3.Session("fake", "fake", region_name="us-east-1")
    session.resource("dynamodb", endpoint_url="http://127.0.0.1:1")
    session.client("dynamodbstreams", endpoint_url="http://127.0.0.1:1")
    gc.freeze()


def _await_an_order(listener):
    """Returns only in a fork, with what it must run and its standard streams."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that the watchers leave no zombies.
    while True:
        if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
            os._exit(0)
        line = listener.accept()[0]
        if os.fork() == 0:
            break
        line.close()
    # This is a watcher, which forks once more so that it can wait for the status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.close()
    with line, line.makefile() as orders:
        streams = socket.recv_fds(line, 1, 3)[1]
        order = json.loads(orders.readline())
        if (pid := os.fork()) == 0:
            return *order, streams
        for descriptor in streams:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            line.sendall(b"%12d" % pid)
            line.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(arguments, folder, environment, streams):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", errors=sys.stdout.errors, closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.path[:1] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[1:] = rest
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv[:] = ["-c", *rest]
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(code, vars(main))
        case [path, *_]:
            sys.argv[:], sys.path[0] = arguments, os.path.dirname(os.path.abspath(path))
            runpy.run_path(path, run_name="__main__")


@atexit.register
def _leave():
    """This is registered first, so it runs last. It skips freeing all that was imported."""
    status = _status
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        status = 120  # As Python's own exit gives.
    finally:
        os._exit(status)


if __name__ == "__main__":
    _warm_up()
    try:
        _run(*_await_an_order(socket.socket(fileno=int(sys.argv[1]))))
        _status = 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise  # Python prints it, and the status stays 1.
        _status = stop.code or 0
