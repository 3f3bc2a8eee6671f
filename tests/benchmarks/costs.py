"""What it costs to watch 1,000 quiet workflows for a day, from ten minutes on a manual clock."""

from collections import Counter

import dynapoll
from dynapoll.testing import ManualClock
from tests.benchmarks import backlog, readers
from tests.benchmarks.measure import report, sample_item
from tests.benchmarks.streams import serve_live, serving

# On demand, in us-east-1.
DOLLARS = {"read units": 0.125e-6, "GetRecords": 0.2e-6}
SETTLING, MEASURED, DAY = 100, 600, 86_400


def a_day(label, copies, poller_class, *start, **settings):
    import boto3

    session, clock, counts = boto3.Session(), ManualClock(), Counter()

    def count(model, parsed, **_):
        counts.update(["requests", model.name])
        if model.name == "Query":
            # DynamoDB bills an empty query up to one unit, where dynalite reports none.
            counts["read units"] += parsed["ConsumedCapacity"]["CapacityUnits"] or 1

    session.events.register("after-call", count)
    session.events.register(
        "provide-client-params.dynamodb.Query",
        lambda params, **_: params.update(ReturnConsumedCapacity="TOTAL"),
    )
    with poller_class(clock=clock, session=session, **settings) as poller:
        poller.subscribe(id)
        poller.start_polling(*start)
        clock.advance(SETTLING)
        counts.clear()
        clock.advance(MEASURED)
        assert poller.is_polling()
        assert not poller.stats.errors
    daily = {name: number * copies * DAY / MEASURED for name, number in counts.items()}
    dollars = sum(daily.get(name, 0) * price for name, price in DOLLARS.items())
    report(label, "; ".join(f"{name} {n:,.0f}" for name, n in daily.items()) + f"; ${dollars:.2f}")


def quiet(options):
    with readers.boto3_table().batch_writer() as batch:
        for number in range(50):
            batch.put_item(sample_item("quiet", backlog.FIRST + number))
    service = dynapoll.DynamoDbPollingService
    a_day("a poller each", 1000, service, "quiet")
    a_day("a poller each, max_interval=30", 1000, service, "quiet", max_interval=30)
    for shards in 1, 4:
        with serving(serve_live, shards, 0, 1, 1, 0):
            a_day(f"one table poller, {shards} shard(s)", 1, dynapoll.TablePoller)
