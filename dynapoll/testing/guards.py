"""Keeps a test that uses the ``dynapoll_table`` fixture from reaching AWS, or passing by mistake.

Each guard lasts until the fixture undoes its patches.
"""

import logging
from typing import Any

import pytest
from botocore.httpsession import URLLib3Session

from dynapoll.dynamodb import resource
from dynapoll.errors import ReceiverError


def refuse_aws(patch: pytest.MonkeyPatch) -> None:
    """Fails the test instead of sending a request to AWS's DynamoDB or its streams.

    The environment can't redirect a client that was made before the fixture, as at import.
    """
    send = URLLib3Session.send

    def send_unless_to_aws(session: URLLib3Session, request: Any) -> Any:
        if resource.is_aws(request.url):
            pytest.fail(
                "This DynamoDB client points at AWS, so its request wasn't sent. Make the client "
                "during the test, and not at import, and give it no endpoint_url."
            )
        return send(session, request)

    patch.setattr(URLLib3Session, "send", send_unless_to_aws)


def catch_failed_asserts(patch: pytest.MonkeyPatch) -> list[BaseException]:
    """Returns a list that gains the exception of each ``assert`` that fails in a callback.

    pytest can't see those by itself, since the poller catches them on another thread.
    """
    failed: list[BaseException] = []

    def note(cause: BaseException | None) -> None:
        if isinstance(cause, AssertionError | pytest.fail.Exception):
            failed.append(cause)

    # What a handler raises becomes a ReceiverError, whether it is then retried, parked or skipped.
    make_error = ReceiverError.__init__

    def make_and_note(error: ReceiverError, *arguments: Any, **keywords: Any) -> None:
        make_error(error, *arguments, **keywords)
        note(error.cause)

    # What on_error or on_stop raises is only logged.
    def note_logged(record: logging.LogRecord) -> bool:
        note(record.exc_info[1] if record.exc_info else None)
        return True

    patch.setattr(ReceiverError, "__init__", make_and_note)
    logger = logging.getLogger("dynapoll")
    patch.setattr(logger, "filters", [note_logged, *logger.filters])
    return failed
