"""The mirror command on PostgreSQL: its rate, and what crashes do to it."""

import os
import random
import time
from functools import partial

from tests.benchmarks.measure import apart, interleaved, ratios, report, sample_item, spread
from tests.benchmarks.streams import FIRST, serve_stored, serving
from tests.django.crash_scenario import BLOWS, Commands, project_environment
from tests.support.postgres import postgres


def insert(count, in_bulk, url=None):
    """Rows a second: by the command if there is a stream's URL, and otherwise by a bare loop."""
    import django
    from django.core.management import call_command
    from django.db import transaction

    django.setup()
    from tests.support.django_mirror.models import Row

    call_command("migrate", run_syncdb=True, verbosity=0)
    call_command("flush", interactive=False)
    flags = {"endpoint_url": url, "no_follow": True, "interval": 0.01}
    items = [sample_item(f"wf-{number % 100}", FIRST + number) for number in range(count)]
    command = "mirror_batches" if in_bulk else "mirror"
    if url:
        call_command(command, **flags | {"checkpoint": "db:warm-up"}, actions="remove")
    start = time.perf_counter()
    if url:
        call_command(command, since="oldest", checkpoint="db:mirror", **flags)
    elif in_bulk:
        for first in range(0, count, 500):
            batch = items[first : first + 500]
            Row.objects.bulk_create(Row(stamp=item["timestamp"], data=item) for item in batch)
    else:
        with transaction.atomic():
            for item in items:
                Row.objects.create(stamp=item["timestamp"], data=item)
    seconds = time.perf_counter() - start
    assert Row.objects.count() == count
    return count / seconds


def rate(options, *, in_bulk=False):
    count = int((100_000 if in_bulk else 20_000) * options.size)
    with postgres() as cluster, serving(serve_stored, count, "NEW_IMAGE") as url:
        os.environ.update(project_environment(cluster))
        contestants = {
            "the command": partial(apart, insert, count, in_bulk, url),
            "a bare loop": partial(apart, insert, count, in_bulk),
        }
        results = interleaved(options.rounds, contestants)
    for name, rates in results.items():
        report(f"{name}, rows a second", spread(rates, 0))
    report("the command's share of that rate", spread(ratios(*results.values())))


def batch_rate(options):
    rate(options, in_bulk=True)


def crashes(options):
    events, faults = int(20_000 * options.size), max(int(30 * options.size), len(BLOWS))
    chosen = (BLOWS * faults)[:faults]
    random.Random(1).shuffle(chosen)
    with postgres() as cluster:
        report(
            f"{events:,} events, {faults} faults", Commands(cluster).run(events, chosen).damage()
        )
