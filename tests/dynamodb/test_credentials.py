"""When credentials are looked for again, and which are taken."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest
from botocore.exceptions import MissingDependencyException

import dynapoll
from dynapoll import SourceError, emit
from dynapoll.testing import EventRecorder

FAR_OFF = "2999-01-01T00:00:00Z"
ROLE = "[profile role]\nrole_arn=arn:aws:iam::123456789012:role/reader\nsource_profile={}\n"
ASSUMED = f"""<AssumeRoleResponse><AssumeRoleResult><Credentials>
<AccessKeyId>assumed</AccessKeyId><SecretAccessKey>x</SecretAccessKey>
<SessionToken>x</SessionToken><Expiration>{FAR_OFF}</Expiration>
</Credentials></AssumeRoleResult></AssumeRoleResponse>""".encode()


@pytest.fixture(autouse=True)
def files(isolated, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("credentials").absolute()))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(Path("config").absolute()))
    Path("config").write_text(ROLE.format("default"))
    store("old")


@pytest.fixture
def sts(serve, monkeypatch):
    server = serve(lambda exchange: exchange.reply(200, ASSUMED))
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.url)
    return server


@pytest.fixture
def dynamodb(serve, monkeypatch):
    """To which only the key 'old' has expired."""

    def answer(exchange):
        if signer(exchange) == "old":
            exchange.refuse("ExpiredTokenException")
        else:
            exchange.reply(200, {"Items": []})

    server = serve(answer)
    monkeypatch.setenv("DYNAPOLL_ENDPOINT_URL", server.url)
    return server


def store(key, profile="default"):
    text = f"[{profile}]\naws_access_key_id={key}\naws_secret_access_key=x\n"
    Path("credentials").write_text(text)


def signer(exchange):
    return re.search(r"Credential=(\w+)/", exchange.headers["Authorization"])[1]


def refuse_role(exchange, code):
    error = f"<Error><Code>{code}</Code><Message>Refused</Message></Error>"
    exchange.reply(403, f"<ErrorResponse>{error}</ErrorResponse>".encode())


def write(**settings):
    emit("wf", "note", config=dynapoll.load_config(**settings))


def refusal(**settings):
    with pytest.raises(SourceError) as caught:
        write(**settings)
    assert caught.value.permanent
    return str(caught.value)


@pytest.mark.parametrize(
    ("profile", "meanwhile", "machine_has_a_role"),
    [
        (None, "", False),
        (None, "", True),
        (None, "[default]\naws_access_key_id=new\n", False),
        (None, "[defa", False),
        ("work", "", False),
    ],
)
def test_a_token_that_expires_while_its_file_is_rewritten_waits_for_its_successor(
    dynamodb, serve, make_service, clock, monkeypatch, profile, meanwhile, machine_has_a_role
):
    if machine_has_a_role:
        role = {"AccessKeyId": "host", "SecretAccessKey": "x", "Token": "x", "Expiration": FAR_OFF}
        agent = serve(lambda exchange: exchange.reply(200, role))
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.url)
    store("old", profile or "default")
    dynapoll.get_dynamodb_resource(profile=profile)
    Path("credentials").write_text(meanwhile)
    service = make_service(clock=clock, profile=profile, stop_on_permanent_error=True)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    store("new", profile or "default")
    clock.advance(1)
    assert [error.code for error in recorder.errors] == ["ExpiredTokenException"]
    assert list(map(signer, dynamodb.requests))[:3] == ["old", "old", "new"]


def test_a_denied_request_does_not_assume_the_role_again(dynamodb, sts):
    dynamodb.answer = lambda exchange: exchange.refuse("AccessDeniedException")
    for _ in range(3):
        assert "dynamodb:PutItem" in refusal(profile="role")
    assert len(sts.requests) == 1


def test_a_denied_role_is_named_as_the_cause(dynamodb, sts):
    sts.answer = lambda exchange: refuse_role(exchange, "AccessDenied")
    message = refusal(profile="role")
    assert "AssumeRole failed (AccessDenied)" in message
    assert ("dynamodb:" in message, len(sts.requests)) == (False, 1)


def test_a_roles_rotated_source_is_picked_up(dynamodb, sts):
    def answer(exchange):
        if signer(exchange) == "old":
            refuse_role(exchange, "ExpiredToken")
        else:
            exchange.reply(200, ASSUMED)

    sts.answer = answer
    dynapoll.get_dynamodb_resource(profile="role")
    store("new")
    write(profile="role")
    assert list(map(signer, sts.requests))[-2:] == ["old", "new"]


def test_a_slow_renewal_holds_up_no_other_connection(dynamodb, sts):
    asked, others_done = threading.Event(), threading.Event()

    def answer(exchange):
        if signer(exchange) == "old":
            return refuse_role(exchange, "ExpiredToken")
        asked.set()
        others_done.wait(30)
        return exchange.reply(200, ASSUMED)

    sts.answer = answer
    dynapoll.get_dynamodb_resource(profile="role")
    store("new")
    with ThreadPoolExecutor() as pool:
        renewing = pool.submit(write, profile="role")
        try:
            assert asked.wait(20)
            pool.submit(write).result(10)
        finally:
            others_done.set()
        renewing.result()


@pytest.mark.parametrize("source", ["defualt", "role"])
def test_a_wrong_source_profile_is_permanent(dynamodb, sts, source):
    Path("config").write_text(ROLE.format(source))
    assert "~/.aws/config" in refusal(profile="role")


def test_a_malformed_endpoint_is_permanent(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "no scheme")
    assert "AWS_ENDPOINT_URL" in refusal()


def test_a_missing_botocore_extra_is_permanent(dynamodb):
    def fail(**_):
        raise MissingDependencyException(msg="Install botocore[crt]")

    session = boto3.Session()
    session.events.register("before-sign", fail)
    assert "Install botocore[crt]" in refusal(session=session)
