"""The contestants for a stream's backlog: ``python -m tests.support.stream_readers NAME COUNT``.

Each reads every field of so many records, and the microseconds of CPU a record are printed. This
imports nothing else of the project's, since bloop runs where dynapoll isn't installed.
"""

import itertools
import sys
import time

TABLE = "workflow-events"
FIELDS = 13


def dynapoll():
    from dynapoll import follow_table

    def read():
        with follow_table(since="oldest") as events:
            for event in events:
                yield event.data

    return read


def _stream_arn():
    from boto3 import client

    return client("dynamodb").describe_table(TableName=TABLE)["Table"]["LatestStreamArn"]


def boto3():
    from boto3 import client
    from boto3.dynamodb.types import TypeDeserializer

    streams, arn, decode = client("dynamodbstreams"), _stream_arn(), TypeDeserializer().deserialize

    def read():
        [shard] = streams.describe_stream(StreamArn=arn)["StreamDescription"]["Shards"]
        iterator = streams.get_shard_iterator(
            StreamArn=arn, ShardId=shard["ShardId"], ShardIteratorType="TRIM_HORIZON"
        )["ShardIterator"]
        while True:
            page = streams.get_records(ShardIterator=iterator)
            for record in page["Records"]:
                yield {name: decode(wire) for name, wire in record["dynamodb"]["NewImage"].items()}
            iterator = page["NextShardIterator"]

    return read


def bloop():
    from bloop import BaseModel, Column, Engine, Integer, String

    class Event(BaseModel):
        class Meta:
            table_name = TABLE
            stream = {"include": {"new", "old"}}  # noqa: RUF012

        workflow_id = Column(String, hash_key=True)
        timestamp = Column(Integer, range_key=True)
        duration_ms, ttl = (Column(Integer) for _ in range(2))
        event_type, event_id, trace_id, agent_name, system = (Column(String) for _ in range(5))
        operation, input, output, status = (Column(String) for _ in range(4))

    engine, names = Engine(), [column.name for column in Event.Meta.columns]
    engine.bind(Event, skip_table_setup=True)
    Event.Meta.stream["arn"] = _stream_arn()

    def read():
        for record in filter(None, engine.stream(Event, "trim_horizon")):
            yield {name: getattr(record["new"], name) for name in names}

    return read


def main(name, count):
    read = {"dynapoll": dynapoll, "boto3": boto3, "bloop": bloop}[name]()
    next(read())  # To warm up.
    start = time.process_time()
    fields = sum(1 for item in itertools.islice(read(), count) for _ in item.values())
    cpu = time.process_time() - start
    assert fields == count * FIELDS, f"{name} read {fields} fields"
    print(cpu / count * 1e6)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
