"""What the feed's client makes of a refusal."""

import pytest

from dynapoll.changes import ChangesPoller
from dynapoll.testing import EventRecorder


@pytest.fixture
def error_for(serve, stack, clock):
    def error_for(*reply):
        server = serve(lambda exchange: exchange.reply(*reply))
        poller = stack.enter_context(ChangesPoller(server.url, clock=clock))
        recorder = EventRecorder(poller)
        poller.start_polling()
        return recorder.wait_for_errors(timeout=20)[0]

    return error_for


def test_a_403_is_permanent_from_a_feed_but_not_from_a_proxy(error_for):
    assert error_for(403, {"message": "Not for this key"}).permanent
    assert not error_for(403, b"<html>Forbidden</html>").permanent


@pytest.mark.parametrize(
    "header", ["soon", "0", "9" * 5000, "Mon, 01 Jan 2001 00:00:00 GMT"], ids=range(4)
)
def test_a_retry_after_of_no_use_leaves_the_usual_backoff(error_for, header):
    assert error_for(429, b"", {"Retry-After": header}).retry_in == 1
