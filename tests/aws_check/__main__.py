"""The command: it explains itself, and with --run makes a table, checks it and deletes it."""

import argparse
import signal
import sys

from botocore.exceptions import BotoCoreError, ClientError

from dynapoll._util.text import printable
from dynapoll.dynamodb.resource import is_aws
from tests.aws_check import checks
from tests.aws_check.table import NotSettled, Table

ABOUT = """\
Measures what dynapoll assumes of DynamoDB and its streams, with plain boto3. It makes
one on-demand table named dynapoll-check-..., touches no other, and deletes it at the end, also
after a failure or Ctrl-C. It takes about seven minutes and makes some 800 small writes and
a few thousand reads, which costs less than one US cent. Nothing happens without --run.
"""


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.aws_check", description=ABOUT, allow_abbrev=False
    )
    parser.add_argument("--run", action="store_true", help="make the table and run the checks")
    parser.add_argument("--region", help="where to make the table; needed with --run")
    parser.add_argument("--profile", help="an AWS profile, instead of boto3's default credentials")
    parser.add_argument("--endpoint-url", help="a local server to use instead of AWS")
    parser.add_argument(
        "--idle",
        type=int,
        metavar="SECONDS",
        help="the length of each of the two pauses that give the stream empty pages (default: 120)",
    )
    parser.add_argument(
        "--bucket",
        help="an S3 bucket for the check of bulk imports, which adds their time and cost",
    )
    parser.add_argument("--quick", action="store_true", help="take tiny samples, as a rehearsal")
    options = parser.parse_args()
    if not options.run:
        parser.print_help()
        return 0
    if not options.region:
        parser.error("--run needs --region")
    if options.idle is not None and options.idle < 1:
        parser.error("--idle must be at least 1")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return run(options)
    except KeyboardInterrupt:
        return 130
    except (BotoCoreError, ClientError, NotSettled, ValueError) as error:
        print(f"The check failed: {printable(str(error))}", file=sys.stderr)
        return 1


def run(options):
    sizes = checks.QUICK if options.quick else checks.FULL
    sizes = sizes._replace(idle=options.idle or sizes.idle)
    table = Table(options.region, options.profile, options.endpoint_url)
    endpoint = table.db.meta.endpoint_url
    print(f"Making the table {table.name} at {endpoint}.", flush=True)
    if not is_aws(endpoint):
        print("This server isn't AWS, so nothing below says how AWS behaves.")
    with table:
        for number, title, check in checks.Checks(table, sizes, options.bucket).in_order():
            print(f"\n{number}. {title}", flush=True)
            try:
                for finding in check():
                    print(f"   {printable(finding)}", flush=True)
            except (BotoCoreError, ClientError, NotSettled) as error:
                print(f"   Not settled: {printable(str(error))}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
