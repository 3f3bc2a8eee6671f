"""Makes the requests of a scan that has no run, such as ``ls``, at the pace of ``scan_rate``."""

import threading
from typing import Any

from dynapoll._util.monotonic import real_monotonic
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.codec import UNDECODED, Wire
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.dynamodb.scan_pace import DEFAULT_RATE, ScanPace, default_rate, units_of
from dynapoll.dynamodb.target import Table
from dynapoll.errors import SourceError


class PacedReads:
    """Sleeps as the pace requires. Use it from one thread at a time.

    Without a ``rate``, it asks for the table's capacity. Unless it ``is_patient``, it gives up on
    throttling that slowing down doesn't cure.
    """

    def __init__(self, rate: float | None, *, is_patient: bool = False) -> None:
        self._pace = None if rate is None else ScanPace(rate)
        self._is_patient = is_patient

    def call(self, table: Table, operation: str, **params: Any) -> Wire:
        self._pace = pace = self._pace or ScanPace(_rate_for(table))
        params["ReturnConsumedCapacity"] = "TOTAL"
        while True:
            if (wait := pace.due(0) - real_monotonic()) > 0:
                threading.Event().wait(wait)
            permit = pace.begin(0, real_monotonic())
            limit = {"Limit": permit.limit} if operation == "scan" and permit.limit else {}
            try:
                reply = call_with_retries(table, operation, failures.THROTTLED, **limit | params)
            except SourceError as error:
                if error.code not in failures.THROTTLED:
                    pace.end(permit, real_monotonic(), units=0, items=0, size=0)
                    raise
                if pace.throttled(permit, real_monotonic()) and not self._is_patient:
                    raise
            else:
                size = sum(map(len, items := reply.get(UNDECODED, ())))
                pace.end(permit, real_monotonic(), units_of(reply, size), len(items), size)
                return reply


def _rate_for(table: Table) -> float:
    with failures.ignoring(*failures.DENIED):
        return default_rate(call_with_retries(table, "describe_table").get("Table", {}))
    return DEFAULT_RATE
