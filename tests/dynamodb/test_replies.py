"""What is believed of a reply, and what a refusal is taken to mean."""

import gzip
import zlib

import boto3
import pytest

import dynapoll
from dynapoll import SourceError, emit, follow, get_dynamodb_resource
from dynapoll.testing import EventRecorder


def summed(body):
    return {"x-amz-crc32": zlib.crc32(body)}


def changed(body):
    return body.replace(b'"100"', b'"900"')


def zipped(body, sum_of):
    packed = gzip.compress(body, compresslevel=0)  # Stored as it is, so a digit can be changed.
    headers = summed(packed if sum_of == "packed" else body) | {"Content-Encoding": "gzip"}
    return packed, headers


FORMS = {
    "plain": lambda body: (body, summed(body)),
    "zipped by the server": lambda body: zipped(body, "packed"),
    "zipped by a proxy": lambda body: zipped(body, "body"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_digit_is_an_error_and_is_read_again(table, serve, make_service, clock, form):
    def change_first_reply(exchange):
        body, headers = FORMS[form](exchange.fetch(table.endpoint_url)[1])
        exchange.reply(200, changed(body) if len(proxy.requests) == 1 else body, headers)

    table.put(1, amount=100)
    proxy = serve(change_first_reply)
    service = make_service(clock=clock, endpoint_url=proxy.url, stop_on_permanent_error=True)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    [error] = recorder.wait_for_errors(timeout=20)
    clock.advance(1)
    assert (error.code, error.permanent) == ("BadReply", False)
    assert [event.data["amount"] for event in recorder.events] == [100]


CONDITION_FAILED = b'{"__type": "ConditionalCheckFailedException"}'
SIGNED_LONG_AGO = "Signature expired: 20300101T000000Z is now earlier than 20300101T001000Z"
NOT_STORED = {
    "a success with a wrong checksum": lambda exchange: exchange.reply(200, b"{}", summed(b"x")),
    "a refusal with one": lambda exchange: exchange.reply(400, CONDITION_FAILED, summed(b"x")),
    "a proxy's 200": lambda exchange: exchange.reply(200, b"<html>Sign in</html>"),
    "an empty 200": lambda exchange: exchange.reply(200),
    "a proxy's 401": lambda exchange: exchange.reply(401, b"<html>Sign in</html>"),
    "a proxy's 403": lambda exchange: exchange.reply(403, b"<html>Forbidden</html>"),
    "an old signature": lambda exchange: exchange.refuse(
        "InvalidSignatureException", message=SIGNED_LONG_AGO
    ),
}


@pytest.mark.parametrize("fault", NOT_STORED)
def test_emit_sends_the_same_event_again_after(moto_table, serve, fault):
    def fail_once(exchange):
        if len(proxy.requests) == 2:  # The first asks for the last key.
            NOT_STORED[fault](exchange)
        else:
            exchange.forward(moto_table.endpoint_url)

    proxy = serve(fail_once)
    event = emit("wf", "workflow_complete", config=dynapoll.load_config(endpoint_url=proxy.url))
    _, first, second = proxy.requests
    assert (first.body, list(follow("wf", 20))) == (second.body, [event])


def test_the_users_own_replies_are_not_checked(serve):
    server = serve(lambda exchange: exchange.reply(200, b'{"TableNames": []}', summed(b"x")))
    client = get_dynamodb_resource(endpoint_url=server.url).meta.client
    assert client.list_tables()["TableNames"] == []


@pytest.mark.parametrize(
    ("code", "said", "cure"),
    [
        ("AccessDeniedException", "KMS key access denied error: no", "Grant kms:Decrypt"),
        ("AccessDeniedException", "role/kms-admin can't query", "permission dynamodb:PutItem"),
        ("InvalidSignatureException", "The signature does not match", "rejected the credentials"),
    ],
)
def test_a_refusal_names_its_own_cure(serve, code, said, cure):
    server = serve(lambda exchange: exchange.refuse(code, message=said))
    with pytest.raises(SourceError, match=cure) as caught:
        emit("wf", "note", config=dynapoll.load_config(endpoint_url=server.url))
    assert (caught.value.code, caught.value.permanent) == (code, True)


@pytest.mark.parametrize(
    ("said", "expired"),
    [("can't start new thread", False), ("the refreshed credentials are still expired", True)],
)
def test_a_runtime_error_is_an_expiry_only_if_it_says_so(make_service, clock, said, expired):
    def fail(**_):
        raise RuntimeError(said)

    session = boto3.Session()
    session.events.register("before-sign", fail)
    recorder = EventRecorder(service := make_service(clock=clock, session=session))
    service.start_polling("wf")
    [error] = recorder.wait_for_errors(timeout=20)
    assert said in str(error)
    assert ("credentials have expired" in str(error), error.permanent) == (expired, False)
