"""Embedded DynamoDB: moto on loopback, in a child process.

moto's state is global to a process, so in the user's own process their ``mock_aws`` would wipe
our tables, and their frozen time would be the server's.
"""

import json
import os
import subprocess
import sys
from typing import Any, Self

from dynapoll.config.extras import require
from dynapoll.dynamodb.botocore_internals import isolated_session
from dynapoll.errors import ConfigError, SourceError

REGION = "us-east-1"
# The server accepts any credentials.
_FAKE_KEY = "local"


class EmbeddedDynamoDB:
    """A child process that serves DynamoDB on ``endpoint_url``.

    It runs until ``close`` is called or this process ends. The child exits when its standard input
    closes, so even ``kill -9`` of the parent leaves nothing behind.
    """

    def __init__(self, port: int = 0) -> None:
        require("local", "Embedded DynamoDB")
        self._process = subprocess.Popen(
            # Run as a file, and with -P, so that nothing in the user's folder shadows an import.
            [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "moto_server.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "MOTO_"))},
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        try:
            answer = self._ask(port=port)
            if "error" in answer:
                raise ConfigError(
                    f"Can't listen on port {port}: {answer['error']}. Choose another."
                )
            self.endpoint_url = f"http://127.0.0.1:{answer['port']}"
            self._session = isolated_session(_FAKE_KEY, _FAKE_KEY)
        except BaseException:
            self.close()
            raise

    @property
    def settings(self) -> dict[str, Any]:
        """Settings that reach this server, whatever AWS account the environment names."""
        return {"endpoint_url": self.endpoint_url, "region": REGION, "session": self._session}

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that point dynapoll and boto3 at this server."""
        return {
            "DYNAPOLL_ENDPOINT_URL": self.endpoint_url,
            "DYNAPOLL_REGION": REGION,
            "AWS_ENDPOINT_URL_DYNAMODB": self.endpoint_url,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ACCESS_KEY_ID": _FAKE_KEY,
            "AWS_SECRET_ACCESS_KEY": _FAKE_KEY,
            "AWS_ENDPOINT_URL_DYNAMODB_STREAMS": self.endpoint_url,
        }

    def fail_next(self, count: int, code: str) -> None:
        self._ask(order="fail_next", count=count, code=code)

    def replace_stream(self, table_name: str) -> None:
        self._ask(order="replace_stream", table_name=table_name, region=REGION)

    def reset(self) -> None:
        """Drop every table, and any failures still to come."""
        self._ask(order="reset")

    def wait(self) -> None:
        self._process.wait()

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _ask(self, **order: object) -> dict[str, Any]:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        print(json.dumps(order), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SourceError("Embedded DynamoDB has stopped; its own error is above.")
        answer: dict[str, Any] = json.loads(line)
        return answer
