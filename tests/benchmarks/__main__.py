import argparse
import contextlib
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import dynapoll
from tests.benchmarks import (
    backfill,
    backlog,
    batches,
    checkpoints,
    copies,
    costs,
    feed,
    feed_live,
    live,
    mirror,
    monitoring,
    streams,
    viewer,
    wide_items,
    workers,
)
from tests.support import servers

ON_DYNALITE = {
    "backlog": backlog.beside_peers,
    "instructions": backlog.count_instructions,
    "tail": backlog.tail,
    "scale": backlog.at_scale,
    "idle": backlog.idle,
    "latency": live.latency,
    "skew": live.skew,
    "quiet": costs.quiet,
    "feed": feed.serving,
    "savings": feed.savings,
    "viewer": viewer.measure,
    "viewer-long": viewer.long_workflow_alone,
    "monitoring": monitoring.costs,
    "mirror": mirror.rate,
    "mirror-batches": mirror.batch_rate,
    "mirror-crashes": mirror.crashes,
    "checkpoint-live": checkpoints.live,
    "checkpoint-backlog": checkpoints.backlog,
    "checkpoint-feed": checkpoints.board,
    "checkpoint-takeover": checkpoints.takeover,
    "checkpoint-crashes": checkpoints.crashes,
    "batches": batches.slow_destination,
    "wide-items": wide_items.peaks,
    "workers-backlog": workers.slow_backlog,
    "workers-cpu": workers.beside_release,
    "workers-crashes": workers.crashes,
}
GROUPS = ON_DYNALITE | {
    "backfill-rate": backfill.rate,
    "backfill-memory": backfill.memory,
    "backfill-gap": backfill.healing,
    "copy-rate": copies.rate,
    "copy-memory": copies.memory,
    "copy-tables": copies.quiet_tables,
    "copy-live": copies.live,
    "copy-crashes": copies.crashes,
    "feed-delay": feed_live.delay,
    "feed-waiters": feed_live.waiters,
    "feed-board": feed_live.board,
    "feed-year": feed_live.year,
    "stream-backlog": streams.backlog,
    "stream-subscriptions": streams.subscriptions,
    "stream-shards": streams.many_shards,
    "stream-crashes": streams.crashes,
    "workers-speedup": workers.speedup,
    "workers-live": workers.live,
    "workers-memory": workers.stuck_key,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; the default is all")
    parser.add_argument("--rounds", type=int, default=7, help="interleaved runs of each contestant")
    parser.add_argument("--chart", type=os.path.abspath, help="draw the backlog in this SVG file")
    parser.add_argument("--size", type=float, default=1, help="scale stream and worker groups")
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"no such group: {min(unknown)}")
    groups = options.groups or GROUPS
    if ON_DYNALITE.keys() & groups and not servers.find_dynalite():
        parser.error("needs Node and dynalite: npm install --prefix .ci --no-package-lock")

    for name in [name for name in os.environ if name.startswith(("AWS_", "DYNAPOLL_"))]:
        del os.environ[name]
    print(f"Python {platform.python_version()}, boto3 {version('boto3')}, {os.cpu_count()} cores")
    for name in groups:
        # The others start their own servers. Until then, requests go where nothing listens.
        nowhere = contextlib.nullcontext("http://127.0.0.1:1")
        server = servers.dynalite() if name in ON_DYNALITE else nowhere
        with server as url, tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ.update(
                AWS_ACCESS_KEY_ID="fake",
                AWS_SECRET_ACCESS_KEY="fake",
                AWS_DEFAULT_REGION="us-east-1",
                AWS_EC2_METADATA_DISABLED="true",
                AWS_ENDPOINT_URL=url,
                DYNAPOLL_ENDPOINT_URL=url,
                PYTHONPATH=str(servers.ROOT),
            )
            if name in ON_DYNALITE:
                dynapoll.create_table()
            print(f"\n{name}", flush=True)
            GROUPS[name](options)
            os.chdir(Path(folder).parent)


if __name__ == "__main__":
    main()
