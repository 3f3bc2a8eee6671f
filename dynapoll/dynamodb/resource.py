"""The module-level boto3 resources, and their credentials and endpoints.

There is one resource for each set of connection settings. It is made on first use, and shared by
every poller and thread. A forked child makes its own.
"""

import contextlib
import ipaddress
import os
import re
import weakref
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import attrs

from dynapoll._util.fork import ForkSafeLock, in_child
from dynapoll.config import Config, scopes
from dynapoll.config.loader import resolve
from dynapoll.config.parts import Connection
from dynapoll.dynamodb import botocore_internals, failures

if TYPE_CHECKING:
    import boto3
    from mypy_boto3_dynamodb import DynamoDBServiceResource as Resource

# In seconds. botocore's defaults are 60 s each, but a full page takes well under a second.
_CONNECT_TIMEOUT = 5
_READ_TIMEOUT = 10
# Where boto3 ends up looking when it finds no other credentials.
_MACHINE_ROLES = {"iam-role", "container-role"}
# How AWS's hosts name DynamoDB or its streams. Customers' own servers are in AWS's domains too.
_SERVICE_IN_HOST = re.compile(r"\b(dynamodb|ddb)(-fips|-streams)*\.")


@attrs.define(eq=False)
class Link:
    """The boto3 objects that have been built for one ``Connection``.

    A client never looks for credentials a second time, so new credentials mean a whole new link.
    """

    resource: "Resource"
    # None if the user gave the session, since a reference here would keep theirs alive for ever.
    own_session: "boto3.Session | None"
    # The DynamoDB Streams client, which is made when a table is first followed.
    streams: Any = None


@attrs.define
class _Slot:
    """The links that were built from one boto3 session, by their connection settings.

    A user's session can serve several regions or endpoints. One of ours has a single link.
    """

    links: dict[tuple[object, ...], Link] = attrs.Factory(dict)
    # Guards the session, which isn't thread-safe. Finding credentials can take as long as a person
    # takes to type a code, so nobody else's requests may need this lock.
    lock: ForkSafeLock = attrs.Factory(ForkSafeLock)
    renewals_tried: int = 0


_of_own_sessions: dict[tuple[object, ...], _Slot] = {}
_of_users_sessions: weakref.WeakKeyDictionary[object, _Slot] = weakref.WeakKeyDictionary()
# Guards importing. A child forked in the middle would wait for ever for a half-imported boto3.
_import_lock = ForkSafeLock()
_import_lock.hold_during_fork()


def get_dynamodb_resource(config: Config | None = None, **settings: Any) -> "Resource":
    """Return the boto3 resource that dynapoll uses for these settings.

    Resources aren't thread-safe: from threads, use only its ``meta.client``. It makes one
    attempt for each call, since dynapoll does its own retrying.
    """
    scopes.refuse_others("get_dynamodb_resource()", settings, scopes.CONNECTION)
    return connect(Connection.of(resolve(config, settings))).resource


def reset_dynamodb_resource() -> None:
    """Forget the shared resources, so that the next request reads AWS's settings afresh."""
    _of_own_sessions.clear()
    _of_users_sessions.clear()


def connect(connection: Connection) -> Link:
    """Return the shared link, and build it first if need be. Raises ``SourceError``."""
    key, slot = _key(connection), _slot(connection)
    if key not in slot.links:
        with slot.lock:
            if key not in slot.links:
                try:
                    _import_boto3()
                    session = connection.session or _new_session(connection)
                    slot.links[key] = _build(connection, session)
                except Exception as cause:
                    raise failures.explain_connecting(cause) from failures.safe_to_chain(cause)
    return slot.links[key]


def streams_client(connection: Connection, link: Link) -> Any:
    if link.streams is None:
        with _slot(connection).lock:
            if link.streams is None:
                session = link.own_session or connection.session
                link.streams = _build_streams(
                    connection, session, link.resource.meta.client.meta.endpoint_url
                )
    return link.streams


def is_loopback(endpoint_url: str) -> bool:
    """Whether the URL names this machine: ``localhost``, ``::1`` or any address in 127.0.0.0/8."""
    host = _host(endpoint_url)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_aws(endpoint_url: str) -> bool:
    """Whether the URL is AWS's own DynamoDB or DynamoDB Streams."""
    host = _host(endpoint_url)
    return bool(_SERVICE_IN_HOST.search(host)) and host.endswith(botocore_internals.aws_domains())


def _host(endpoint_url: str) -> str:
    return urlsplit(endpoint_url).hostname or ""


def _build_streams(connection: Connection, session: Any, of_dynamodb: str) -> Any:
    endpoint = _streams_endpoint(session, of_dynamodb)
    host, choices = _host(of_dynamodb), {}
    if endpoint is None:
        # boto3 picks the stream's host, and is told if that must be a FIPS one.
        choices["ignore_configured_endpoint_urls"] = True
        if "-fips." in host:
            choices["use_fips_endpoint"] = True
    options = _client_options(attrs.evolve(connection, endpoint_url=endpoint), **choices)
    botocore_internals.prepare(client := session.client("dynamodbstreams", **options))
    if endpoint is None and ".vpce." in host:
        # Each request fails, rather than this call, so that it is reported as any wrong setting is.
        client.meta.events.register("before-call", _refuse_public_stream)
    return client


def _streams_endpoint(session: Any, of_dynamodb: str) -> str | None:
    """Choose the stream's endpoint, given DynamoDB's.

    An endpoint that is configured for streams comes first. Otherwise a local server's stream is
    read from the same server, so that its user never reaches AWS by accident. ``None`` leaves the
    choice to boto3, since at AWS the two services have different hosts.
    """
    of_all_services = None
    if configured := botocore_internals.profile_for_endpoints(session):
        profile, services = configured
        in_profile = services.get("dynamodb_streams", {}).get("endpoint_url")
        if own := os.environ.get("AWS_ENDPOINT_URL_DYNAMODB_STREAMS") or in_profile:
            return str(own)
        of_all_services = os.environ.get("AWS_ENDPOINT_URL") or profile.get("endpoint_url")
    if not is_aws(of_dynamodb):
        return of_dynamodb
    return of_all_services if of_all_services and of_all_services != of_dynamodb else None


def _refuse_public_stream(**_: object) -> None:
    from botocore.exceptions import InvalidConfigError

    raise InvalidConfigError(
        error_msg="DynamoDB's endpoint is a private (VPC) one, which doesn't serve the table's "
        "stream. Set AWS_ENDPOINT_URL_DYNAMODB_STREAMS to the URL of an interface endpoint for "
        "DynamoDB Streams, or to the public one if the stream may be read over the internet"
    )


def renew(connection: Connection, failed: Link, *, signed: bool) -> Link:
    """Look for new credentials, and return a link that has them, or ``failed`` if there are none.

    ``signed`` is true if ``failed`` has credentials that were refused, and false if it has none.
    """
    if failed.own_session is None:
        return failed
    key, slot = _key(connection), _slot(connection)
    tried = slot.renewals_tried
    with slot.lock:
        # Threads that waited for another's search share its outcome.
        if slot.links.get(key, failed) is failed and slot.renewals_tried == tried:
            # A file that is being rewritten can fail in any way. The next try will look again.
            with contextlib.suppress(Exception):
                session = _new_session(connection)
                if _has_successors(session, failed.own_session if signed else None):
                    slot.links[key] = _build(connection, session)
            slot.renewals_tried += 1
        return slot.links.get(key, failed)


def _has_successors(session: "boto3.Session", refused: "boto3.Session | None") -> bool:
    """Whether ``session`` has credentials that can take over from those of ``refused``."""
    if (new := session.get_credentials()) is None:
        return False
    keys = new.get_frozen_credentials()
    if refused is None or (old := refused.get_credentials()) is None:
        return True
    if new.method in _MACHINE_ROLES and new.method != old.method:
        # This is another identity, found only because the user's own is missing for a moment.
        return False
    try:
        return keys != old.get_frozen_credentials()
    except Exception:  # The old credentials have expired and can't be refreshed.
        return True


def _key(connection: Connection) -> tuple[object, ...]:
    return (
        connection.profile,
        connection.region,
        connection.endpoint_url,
        connection.max_pool_connections,
    )


def _slot(connection: Connection) -> _Slot:
    if (session := connection.session) is not None:
        return _of_users_sessions.get(session) or _of_users_sessions.setdefault(session, _Slot())
    key = _key(connection)
    return _of_own_sessions.get(key) or _of_own_sessions.setdefault(key, _Slot())


def _import_boto3() -> None:
    """Import boto3, and the modules that it would otherwise import during the first request."""
    with _import_lock:
        import encodings.idna  # noqa: F401

        import boto3.dynamodb.table
        import boto3.dynamodb.transform  # noqa: F401


def _new_session(connection: Connection) -> "boto3.Session":
    import boto3

    return boto3.Session(profile_name=connection.profile)


def _build(connection: Connection, session: "boto3.Session") -> Link:
    resource = session.resource("dynamodb", **_client_options(connection))
    botocore_internals.prepare(resource.meta.client)
    botocore_internals.skip_conversions(resource.meta.client)
    return Link(resource, None if connection.session else session)


def _client_options(connection: Connection, **choices: Any) -> dict[str, Any]:
    import botocore.config

    return {
        "region_name": connection.region,
        "endpoint_url": connection.endpoint_url,
        "config": botocore.config.Config(
            connect_timeout=_CONNECT_TIMEOUT,
            read_timeout=_READ_TIMEOUT,
            max_pool_connections=connection.max_pool_connections,
            # botocore's retries sleep where no stop can reach them, and hide failures.
            retries={"mode": "standard", "total_max_attempts": 1},
            # skip_conversions turns validation back on for everyone's calls but ours.
            parameter_validation=False,
            # HTTP_PROXY names a machine that can't reach this one's loopback.
            proxies={} if is_loopback(connection.endpoint_url or "") else None,
            **choices,
        ),
    }


in_child(reset_dynamodb_resource)
