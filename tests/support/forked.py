"""Runs Python in a fork of a process that has already done its imports, which is ``warm.py``.

That skips most of a short child's work, while it still has its own state, signals and output. A
test that is about starting or leaving Python needs a real process, and so uses ``subprocess``.
All forks share one hash seed. Only a quick run on Linux has a warm process, and otherwise
every child is a real one.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys

_ADDRESS = "WARM_PYTHON"
_OPTIONS = {"stdin", "stdout", "stderr", "text", "encoding", "env", "cwd"}
# Python reads these only as it starts.
_AT_START = {
    name: os.environ.get(name)
    for name in ("LANG", "LC_ALL", "PYTHONIOENCODING", "PYTHONUTF8", "PYTHONWARNINGS")
}


@contextlib.contextmanager
def warm_process(root, address):
    """Starts one for this process and its children. It ends when its input closes."""
    environment = {name: value for name, value in _AT_START.items() if value is not None}
    # It makes clients, which could otherwise ask the machine's metadata service about its region.
    environment |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    environment["AWS_EC2_METADATA_DISABLED"] = "true"
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", "tests.support.warm", str(listener.fileno())]
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "env": environment}
        warm = subprocess.Popen(command, cwd=root, **options)
    os.environ[_ADDRESS] = address
    with warm:
        yield


def is_available():
    return _ADDRESS in os.environ


def popen(command, **options):
    """Returns a ``Popen``. It is a fork, unless only a new process can be as asked."""
    environment = options.setdefault("env", os.environ)
    can_fork = (
        is_available()
        and command[0] == sys.executable
        and (command[1] in {"-m", "-c"} or command[1].endswith(".py"))
        and options.keys() <= _OPTIONS
        and all(environment.get(name) == value for name, value in _AT_START.items())
    )
    return (_Fork if can_fork else subprocess.Popen)(command, **options)


class _Fork(subprocess.Popen):
    """It isn't our child, so its id and then its status come through a socket."""

    def _execute_child(self, command, *arguments):
        folder, environment, pipes = *arguments[4:6], arguments[9:15]
        streams = [pipes[0], pipes[3], pipes[5]]
        streams = [usual if given == -1 else given for usual, given in enumerate(streams)]
        self._line = socket.socket(socket.AF_UNIX)
        self._line.connect(os.environ[_ADDRESS])
        socket.send_fds(self._line, [b"."], streams)
        order = [command[1:], os.path.abspath(folder or "."), dict(environment)]
        self._line.sendall(json.dumps(order, default=str).encode() + b"\n")
        self.pid = self._receive()
        self._close_pipe_fds(*pipes)

    def _receive(self):
        return int(self._line.recv(12, socket.MSG_WAITALL))

    def _has_ended(self, timeout):
        if (
            self.returncode is None
            and select.select([self._line], [], [], timeout and max(timeout, 0))[0]
        ):
            with self._line:
                self.returncode = self._receive()
        return self.returncode is not None

    def poll(self):
        self._has_ended(0)
        return self.returncode

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


if __name__ == "__main__":  # For shell scripts, this file takes the same arguments as Python.
    sys.exit(popen([sys.executable, *sys.argv[1:]]).wait())
