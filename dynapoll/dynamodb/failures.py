"""Turning boto3's exceptions into errors that name the cause and the cure. Pure."""

import re

from dynapoll._text import printable, quoted
from dynapoll.config import Config
from dynapoll.errors import SourceError

NO_TABLE = "ResourceNotFoundException"
INVALID = "ValidationException"
CONDITION_FAILED = "ConditionalCheckFailedException"
TABLE_EXISTS = "ResourceInUseException"
UNSUPPORTED = "UnknownOperationException"
# Not faults but DynamoDB's considered answers, so there is no point in asking again.
ANSWERS = {CONDITION_FAILED, TABLE_EXISTS, UNSUPPORTED}
WRONG_KEYS = "WrongKeys"
BAD_REPLY = "BadReply"
UNREACHABLE = {"EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError", "SSLError"}
BAD_SETTINGS = {"NoRegionError", "InvalidRegionError", "ProfileNotFound", "ConfigParseError"}

_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError"}
_DENIED = {"AccessDeniedException", "AccessDenied", "403"}
_EXPIRED = {
    "ExpiredToken",
    "ExpiredTokenException",
    "CredentialRetrievalError",
    "TokenRetrievalError",
    "UnauthorizedSSOTokenError",
    "SSOTokenLoadError",
    "RuntimeError",  # How botocore says that a refresh gave expired credentials.
}
REJECTED = {
    "UnrecognizedClientException",
    "InvalidSignatureException",
    "InvalidClientTokenId",
    "MissingAuthenticationTokenException",
    "401",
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


def _code(cause: Exception) -> str:
    return _answer(cause).get("Code") or type(cause).__name__


def _answer(cause: Exception) -> dict[str, str]:
    response = getattr(cause, "response", None)
    return response.get("Error", {}) if isinstance(response, dict) else {}


def blames_credentials(cause: Exception) -> bool:
    return _code(cause) in _NO_CREDENTIALS | _DENIED | _EXPIRED | REJECTED


def explain(cause: Exception, config: Config, operation: str, region: str | None) -> SourceError:
    code = printable(_code(cause), 80)
    said = printable(_answer(cause).get("Message") or str(cause), 300).rstrip(".")
    table = f"table {quoted(config.table_name)} in region {region}"
    if config.endpoint_url:
        table += f" at {config.endpoint_url}"
    permanent = True
    if code == NO_TABLE:
        message = (
            f"There is no {table}. Check table_name (--table) and region, "
            "or create it with 'dynapoll init'."
        )
    elif code == "NoRegionError":
        message = (
            "No AWS region is set. Set region (--region), DYNAPOLL_REGION or AWS_DEFAULT_REGION."
        )
    elif code in BAD_SETTINGS:
        message = f"{said}. Check profile (--profile), region, AWS_PROFILE and ~/.aws/config."
    elif code in _NO_CREDENTIALS:
        message = (
            f"No AWS credentials were found ({said}). Run 'aws configure', choose a profile "
            "(--profile), or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    elif code in _DENIED:
        action = operation.title().replace("_", "")
        message = f"Access denied to {table}: {said}. Grant the IAM permission dynamodb:{action}."
    elif code in REJECTED:
        message = f"AWS rejected the credentials: {said}. Check them, and this machine's clock."
    elif code == INVALID and _ABOUT_KEYS.search(said):
        return wrong_keys(config, said)
    elif code in {INVALID, "ParamValidationError"}:
        message = f"DynamoDB refused the request on {table}: {said}."
    else:
        permanent = False
        if code in _EXPIRED:
            message = f"The AWS credentials have expired or can't be fetched: {said}. Renew them."
        elif code in UNREACHABLE:
            message = f"Can't reach DynamoDB: {said}. Check endpoint_url, region and the network."
        elif code in THROTTLED:
            message = f"DynamoDB is throttling {table} ({code}). If it lasts, add capacity."
        else:
            message = f"A request to {table} failed ({code}): {said}."
    return SourceError(message, code=code, permanent=permanent)


def wrong_keys(config: Config, evidence: str) -> SourceError:
    return SourceError(
        f"The keys of table {quoted(config.table_name)} don't fit the settings "
        f"partition_key={quoted(config.partition_key)}, sort_key={quoted(config.sort_key)} and "
        f"sort_key_prefix={quoted(config.sort_key_prefix)}: {evidence}. Set them to match the "
        "table. Its partition key must be text, and a prefix needs a text sort key.",
        code=WRONG_KEYS,
        permanent=True,
    )


def bad_reply(config: Config) -> SourceError:
    return SourceError(
        f"The reply for table {quoted(config.table_name)} is cut short or isn't DynamoDB's. "
        "If it lasts, check endpoint_url and any proxy.",
        code=BAD_REPLY,
    )
