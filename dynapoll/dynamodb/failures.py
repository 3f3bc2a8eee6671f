"""Turns boto3's exceptions into a ``SourceError`` that names the cause and what to do about it.

It also decides whether an error is permanent, as a missing table or permission is.
"""

import contextlib
import re
from collections.abc import Iterator

from dynapoll._util.text import printable, quoted, without_password
from dynapoll.dynamodb.target import Table
from dynapoll.errors import SourceError, restated

NO_TABLE = "ResourceNotFoundException"
INVALID = "ValidationException"
CONDITION_FAILED = "ConditionalCheckFailedException"
TABLE_EXISTS = "ResourceInUseException"
UNSUPPORTED = "UnknownOperationException"
COLLECTION_FULL = "ItemCollectionSizeLimitExceededException"
# These are DynamoDB's answers rather than faults, so there is no point in asking again.
ANSWERS = {CONDITION_FAILED, TABLE_EXISTS, UNSUPPORTED, COLLECTION_FULL}
WRONG_KEYS = "WrongKeys"
BAD_REPLY = "BadReply"
UNREACHABLE = {"EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError", "SSLError"}
BAD_SETTINGS = {
    "NoRegionError",
    "InvalidRegionError",
    "ProfileNotFound",
    "ConfigParseError",
    "InfiniteLoopConfigError",
    "InvalidChecksumConfigError",
    "InvalidConfigError",
    "InvalidDefaultsMode",
    "InvalidIMDSEndpointError",
    "InvalidIMDSEndpointModeError",
    "InvalidProxiesConfigError",
    "InvalidRetryModeError",
    "InvalidSTSRegionalEndpointsConfigError",
    "UnknownCredentialError",
}

_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError"}
_OF_STREAMS = {"describe_stream", "get_shard_iterator", "get_records"}
DENIED = {"AccessDeniedException", "AccessDenied"}
_EXPIRED = {
    "ExpiredToken",
    "ExpiredTokenException",
    "CredentialRetrievalError",
    "TokenRetrievalError",
    "UnauthorizedSSOTokenError",
    "SSOTokenLoadError",
}
REJECTED = {
    "UnrecognizedClientException",
    "InvalidSignatureException",
    "InvalidClientTokenId",
    "MissingAuthenticationTokenException",
}
THROTTLED = {
    "ProvisionedThroughputExceededException",
    "ThrottlingException",
    "RequestLimitExceeded",
}
_ABOUT_KEYS = re.compile(
    r"key schema|schema type|the key \S+ in the item|mismatch for key|starting key|"
    r"key condition|keycondition|required keys",
    re.IGNORECASE,
)
_ABOUT_KMS = re.compile(r"KMS key|AWSKMS|\bkms:[A-Z]")
_ABOUT_TIME = re.compile(r"Signature (expired|not yet current)")


class BadReply(Exception):
    """Raised for a reply that is damaged or isn't DynamoDB's. Its message says what is wrong."""


@contextlib.contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """Like ``contextlib.suppress``, for a ``SourceError`` that has one of these codes."""
    try:
        yield
    except SourceError as error:
        if error.code not in codes:
            raise


def is_outage(error: Exception) -> bool:
    """Whether the table may have been away, and so may be new. A throttled one is still there."""
    return getattr(error, "code", None) not in THROTTLED


def blames_credentials(cause: Exception) -> bool:
    """Whether new credentials might help. They won't after a denial, since AWS knew the old."""
    return _is_expiry(cause) or _is_rejection(cause) or _code(cause) in _NO_CREDENTIALS


def in_a_run(error: SourceError, *, has_read: bool) -> SourceError:
    """Make rejected credentials a temporary error, if the run has already read with them.

    Credentials that worked a moment ago are most likely being rotated, so new ones will come.
    """
    return restated(error, permanent=False) if has_read and error.code in REJECTED else error


def is_answer_to(cause: Exception, operation: str) -> bool:
    """Whether the request got as far as DynamoDB, which then refused it."""
    return getattr(cause, "operation_name", None) == _action(operation)


def _explain_setup(cause: Exception) -> SourceError | None:
    """Explain a fault in this machine's settings or credentials. Returns None for any other."""
    code, said = _code(cause), _said(cause)
    permanent = True
    if code == "NoRegionError":
        message = (
            "No AWS region is set. Set region (--region), DYNAPOLL_REGION or AWS_DEFAULT_REGION."
        )
    elif code in BAD_SETTINGS:
        message = f"{said}. Check profile (--profile), region, AWS_PROFILE and ~/.aws/config."
    elif code == "ValueError" and said.startswith("Invalid endpoint"):
        message = f"{said}. Check endpoint_url and AWS_ENDPOINT_URL."
    elif code == "MissingDependencyException":
        message = f"{said}."
    elif code in _NO_CREDENTIALS:
        message = (
            f"No AWS credentials were found ({said}). Run 'aws configure', choose a profile "
            "(--profile), or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    elif _is_rejection(cause):
        message = f"AWS rejected the credentials: {said}. Check them, and this machine's clock."
    elif _is_expiry(cause):
        permanent = False
        message = f"The AWS credentials have expired or can't be fetched: {said}. Renew them."
    elif _ABOUT_TIME.search(said):
        permanent = False  # A process that was frozen after signing need only sign again.
        message = f"AWS refused the request's time: {said}. If it lasts, set this machine's clock."
    else:
        return None
    return SourceError(message, code=code, permanent=permanent)


def explain_connecting(cause: Exception) -> SourceError:
    code = _code(cause)
    message = f"Can't set up the connection to DynamoDB ({code}): {_said(cause)}."
    return _explain_setup(cause) or SourceError(message, code=code)


def explain(cause: Exception, table: Table, operation: str, region: str | None) -> SourceError:
    if error := _explain_setup(cause):
        return error
    code, said = _code(cause), _said(cause)
    where = f"table {quoted(table.name)} in region {region}"
    if table.connection.endpoint_url:
        where += f" at {without_password(table.connection.endpoint_url)}"
    permanent = True
    if (step := getattr(cause, "operation_name", None)) and not is_answer_to(cause, operation):
        # botocore makes requests of its own, such as AssumeRole, on the way to ours.
        permanent = code in {*DENIED, "ValidationError"}
        message = (
            f"Can't get AWS credentials, because {step} failed ({code}): {said}. "
            "Check the profile's role, and who is trusted to assume it."
        )
    elif code == NO_TABLE and operation in _OF_STREAMS:
        message = f"Part of the stream of {where} can't be found just now: {said}."
    elif code == NO_TABLE:
        message = f"There is no {where}. {table.if_missing}"
    elif code in DENIED and _ABOUT_KMS.search(str(cause)):
        message = (
            f"Access denied to the KMS key of {where}: {said}. "
            "Grant kms:Decrypt on that key, in IAM and in the key's policy."
        )
    elif code in DENIED:
        action = _action(operation)
        message = f"Access denied to {where}: {said}. Grant the IAM permission dynamodb:{action}"
        message += " on the table's ARN followed by /stream/*." if operation in _OF_STREAMS else "."
    elif code == INVALID and _ABOUT_KEYS.search(said):
        return wrong_keys(table, said)
    elif code == INVALID:
        message = f"DynamoDB refused the request on {where}: {said}."
    elif code == BAD_REPLY:
        return bad_reply(table, said)
    else:
        permanent = False
        if code in UNREACHABLE:
            message = f"Can't reach DynamoDB: {said}. Check endpoint_url, region and the network."
        elif code in {*THROTTLED, "LimitExceededException"} and operation in _OF_STREAMS:
            message = (
                f"DynamoDB is throttling the stream of {where} ({code}). It allows two readers, "
                "or one on a global table, and a Lambda mapping is one. If it lasts, stop one."
            )
        elif code in THROTTLED:
            message = f"DynamoDB is throttling {where} ({code}). If it lasts, add capacity."
        else:
            message = f"A request to {where} failed ({code}): {said}."
            if code.isdecimal():
                message += " If it lasts, check endpoint_url and any proxy."
    return SourceError(message, code=code, permanent=permanent)


def safe_to_chain(cause: Exception) -> Exception | None:
    """Return ``cause``, unless a traceback of it would show the password in an endpoint's URL."""
    # DynamoDB's own answers don't name the endpoint, and callers read them from ``__cause__``.
    return cause if _answer(cause) or without_password(str(cause)) == str(cause) else None


def wrong_keys(table: Table, evidence: str) -> SourceError:
    return SourceError(
        f"The keys of table {quoted(table.name)} don't fit: {evidence}. {table.if_wrong_keys}",
        code=WRONG_KEYS,
        permanent=True,
    )


def bad_reply(table: Table, evidence: str) -> SourceError:
    return SourceError(
        f"The reply for table {quoted(table.name)} is damaged or isn't DynamoDB's: {evidence}. "
        "If it lasts, check endpoint_url and any proxy.",
        code=BAD_REPLY,
    )


def _is_expiry(cause: Exception) -> bool:
    # botocore has no class of its own for a refresh that gave expired credentials.
    stale = isinstance(cause, RuntimeError) and "credentials are still expired" in str(cause)
    return stale or _code(cause) in _EXPIRED


def _is_rejection(cause: Exception) -> bool:
    return _code(cause) in REJECTED and not _ABOUT_TIME.search(_said(cause))


def _action(operation: str) -> str:
    return operation.title().replace("_", "")


def _code(cause: Exception) -> str:
    return printable(_answer(cause).get("Code") or type(cause).__name__, 80)


def _said(cause: Exception) -> str:
    said = without_password(str(_answer(cause).get("Message") or cause))
    return printable(said, 300).rstrip(".")


def _answer(cause: Exception) -> dict[str, str]:
    response = getattr(cause, "response", None)
    return response.get("Error", {}) if isinstance(response, dict) else {}
