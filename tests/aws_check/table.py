"""The throwaway table: making it, writing to it, reading its stream, and deleting it."""

import collections
import contextlib
import signal
import sys
import time
import uuid
from email.utils import parsedate_to_datetime

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from dynapoll._util.text import printable
from dynapoll.dynamodb.resource import is_aws

STREAM = {"StreamEnabled": True, "StreamViewType": "NEW_AND_OLD_IMAGES"}
NOT_FOUND = "ResourceNotFoundException"
THROTTLED = {"LimitExceededException", "ThrottlingException"}
# Seconds to wait for anything that AWS normally does within ten or twenty.
PATIENCE = 180
# Seconds between reads of one shard. Users report throttling above five reads a second.
PACE = 0.2


class NotSettled(Exception):
    """A check couldn't measure what it set out to. The message says why."""


def code_of(error):
    return error.response["Error"].get("Code")


def date_of(reply):
    """The server's time when it answered, in whole seconds since 1970."""
    if date := reply["ResponseMetadata"]["HTTPHeaders"].get("date"):
        # moto sends the header twice, and botocore joins the two.
        return parsedate_to_datetime(date.partition("GMT")[0] + "GMT").timestamp()
    raise NotSettled("the server sends no Date header")


def mark_of(record):
    """The text that ``Table.put`` gave to the write that this record tells of."""
    return record["dynamodb"]["NewImage"]["mark"]["S"]


def time_of(record):
    return record["dynamodb"]["ApproximateCreationDateTime"].timestamp()


def wait_for(condition, what, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise NotSettled(f"gave up after {patience} s of waiting for {what}")
        time.sleep(PACE)
    return value


def _had_no_effect(error):
    """Whether the request was never sent, or was refused at its first attempt."""
    if isinstance(error, ClientError):
        reply = error.response["ResponseMetadata"]
        return reply["HTTPStatusCode"] < 500 and not reply["RetryAttempts"]
    return isinstance(error, NoCredentialsError)


@contextlib.contextmanager
def _uninterrupted():
    """Holds Ctrl-C back until the block has ended. No other thread may be running."""
    stops = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Table:
    """It exists inside a ``with`` block. Its keys are ``id`` (text) and ``step`` (a number)."""

    def __init__(self, region, profile, endpoint_url):
        self.name = f"dynapoll-check-{uuid.uuid4().hex}"
        self.requests = collections.Counter()
        self._made_at = None
        session = boto3.Session(profile_name=profile, region_name=region)
        session.events.register("before-send", self._count)

        def client(service, url, attempts):
            retries = {"mode": "standard", "total_max_attempts": attempts}
            config = Config(
                connect_timeout=5, read_timeout=10, max_pool_connections=32, retries=retries
            )
            return session.client(service, endpoint_url=url, config=config)

        self.db = client("dynamodb", endpoint_url, 3)
        # A local server serves its own stream. With one attempt, no throttling is hidden.
        url = self.db.meta.endpoint_url
        self.streams = client("dynamodbstreams", None if is_aws(url) else url, 1)
        self.s3 = client("s3", None if is_aws(url) else url, 3)

    def _count(self, event_name, **_):
        self.requests[event_name.rpartition(".")[2]] += 1

    def __enter__(self):
        try:
            # Otherwise a deletion could overtake the request that makes the table.
            with _uninterrupted():
                self.db.create_table(
                    TableName=self.name,
                    KeySchema=[
                        {"AttributeName": "id", "KeyType": "HASH"},
                        {"AttributeName": "step", "KeyType": "RANGE"},
                    ],
                    AttributeDefinitions=[
                        {"AttributeName": "id", "AttributeType": "S"},
                        {"AttributeName": "step", "AttributeType": "N"},
                    ],
                    BillingMode="PAY_PER_REQUEST",
                    StreamSpecification=STREAM,
                )
                self._made_at = time.monotonic()
        except BaseException as error:
            # A request whose reply was lost may still have made the table.
            if not _had_no_effect(error):
                self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with _uninterrupted():
            try:
                wait_for(self._try_to_delete, "DynamoDB to accept the deletion")
            except (BotoCoreError, ClientError, NotSettled) as error:
                print(
                    f"The table may still exist, because deleting it failed: "
                    f"{printable(str(error))}\nTo delete it, run: aws dynamodb delete-table "
                    f"--table-name {self.name} --region {self.db.meta.region_name}",
                    file=sys.stderr,
                )
                raise SystemExit(1) from None
            counts = ", ".join(f"{name} {count}" for name, count in self.requests.most_common())
            print(f"\nThe table {self.name} is deleted. Requests made: {counts}.", flush=True)

    def _try_to_delete(self):
        try:
            self.db.delete_table(TableName=self.name)
        except ClientError as error:
            if code_of(error) == NOT_FOUND:
                # A table that was made a moment ago may not be known everywhere yet.
                return self._made_at is None or time.monotonic() - self._made_at > 30
            if code_of(error) in {"ResourceInUseException", *THROTTLED}:
                return False  # It can't be deleted while it is being made or changed.
            raise
        return True

    def describe(self):
        return self.db.describe_table(TableName=self.name)["Table"]

    def put(self, partition, step, mark="-"):
        item = {"id": {"S": partition}, "step": {"N": str(step)}, "mark": {"S": mark}}
        return self.db.put_item(TableName=self.name, Item=item)

    def stream_arn(self):
        if arn := self.describe().get("LatestStreamArn"):
            return arn
        raise NotSettled("the table has no stream")

    def describe_stream(self, arn):
        """Only the first 100 shards are listed, and a new table has far fewer."""
        return self.streams.describe_stream(StreamArn=arn)["StreamDescription"]

    def open_shards(self, arn):
        """The ids of the stream's open shards, once it is enabled and has some."""

        def listed():
            stream = self.describe_stream(arn)
            return stream["StreamStatus"] == "ENABLED" and [
                shard["ShardId"]
                for shard in stream["Shards"]
                if not shard["SequenceNumberRange"].get("EndingSequenceNumber")
            ]

        return wait_for(listed, "the stream to list its shards")

    def find(self, arn, mark):
        """Waits for a write's record. Returns its shard, and that shard's records up to it."""
        self.open_shards(arn)
        shards = self.describe_stream(arn)["Shards"]
        seen = {Reader(self, arn, shard["ShardId"], "TRIM_HORIZON"): [] for shard in shards}

        def look():
            for reader, records in seen.items():
                for record in reader.read() if reader.iterator else ():
                    records.append(record)
                    if mark_of(record) == mark:
                        return reader.shard, records
            return None

        return wait_for(look, "a write to reach the stream")


class Reader:
    """Reads one shard, page by page."""

    def __init__(self, table, arn, shard, kind, **position):
        self.shard, self._streams = shard, table.streams
        self.iterator = table.streams.get_shard_iterator(
            StreamArn=arn, ShardId=shard, ShardIteratorType=kind, **position
        )["ShardIterator"]

    def read(self):
        """The next page's records. A throttled read is tried again, and isn't an empty page."""
        if not self.iterator:
            raise NotSettled("the shard closed during the check")
        reply = wait_for(self._try_to_read, "throttling to end")
        self.iterator = reply.get("NextShardIterator")
        return reply["Records"]

    def _try_to_read(self):
        try:
            return self._streams.get_records(ShardIterator=self.iterator)
        except ClientError as error:
            if code_of(error) not in THROTTLED:
                raise
            return None
