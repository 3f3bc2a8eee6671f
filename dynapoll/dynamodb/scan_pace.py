"""Decides when a scan may send its next request, and for how many items. It does no I/O.

A scan shares the table's read capacity with the user's application, so it keeps to a *rate* of read
units a second. What a page costs is known only from its reply. So each request is charged what it
could cost, the reply settles the difference, and no request goes while units are owed.
"""

import math
from collections.abc import Mapping
from typing import Any

import attrs

DEFAULT_RATE = 6000.0
# The units that a scan may use at once, so that small tables and tests aren't slowed.
FREE_UNITS = 500
# A segment reads one partition at a time, and this is half of a partition's limit.
_SEGMENT_RATE = 1500
_MOST_SEGMENTS = 16
# A segment whose replies take two thirds of a second reads this many units a second.
_SLOW_SEGMENT_RATE = 375
_FULL_PAGE, _UNIT_BYTES = 256, 4096
# After a throttle has halved the rate, this share of the whole comes back each second.
_RECOVERY = 0.01
# After this many throttles in a row the rate is under 1% of the whole, so it can't be the cause.
_QUIET_THROTTLES = 7


def default_rate(description: Mapping[str, Any]) -> float:
    """Returns the rate for a table that ``DescribeTable`` describes like this."""
    provisioned = description.get("ProvisionedThroughput", {}).get("ReadCapacityUnits", 0)
    on_demand = description.get("OnDemandThroughput", {}).get("MaxReadRequestUnits", 0)
    return next((units / 2 for units in (provisioned, on_demand) if units > 0), DEFAULT_RATE)


def segments_for(rate: float) -> int:
    """The table's size doesn't count, because DynamoDB's figure is hours old."""
    return min(math.ceil(rate / _SLOW_SEGMENT_RATE), _MOST_SEGMENTS)


def units_of(reply: Mapping[str, Any], size: int) -> float:
    """Returns what a consistent read of ``size`` bytes cost. A local server may not say."""
    units = (reply.get("ConsumedCapacity") or {}).get("CapacityUnits")
    return max(math.ceil(size / _UNIT_BYTES), 1) if units is None else float(units)


@attrs.frozen
class Permit:
    """Leave to send one request, for at most ``limit`` items if that isn't ``None``."""

    segment: int
    limit: int | None
    charge: float
    sent_at: float


class ScanPace:
    """The pace of one scan. Each ``begin`` must be followed by ``end`` or ``throttled``."""

    def __init__(self, rate: float, segments: int = 1) -> None:
        self._full_rate = self._rate = min(rate, _SEGMENT_RATE * segments)
        self._is_capped = self._full_rate < rate
        self._free = self._balance = float(FREE_UNITS)
        self._time = self._halved_at = -math.inf
        self._segment_due = [-math.inf] * segments
        self._units_an_item: float | None = None
        self._throttles = 0

    def due(self, segment: int) -> float:
        """Returns the time from which the segment may send a request. A reply can lower it."""
        paid_at = -math.inf if self._balance >= 0 else self._time - self._balance / self._rate
        return max(paid_at, self._segment_due[segment])

    def held_back_by(self, segment: int, now: float) -> str | None:
        """Says why the segment must wait. It names ``scan_rate`` only if raising that helps."""
        if self.due(segment) <= max(now, self._segment_due[segment]):
            return None
        if self._rate < self._full_rate:
            return "throttling"
        return None if self._is_capped else "scan_rate"

    def begin(self, segment: int, now: float) -> Permit:
        self._let_time_pass(now)
        allowance, limit = max(self._rate, self._free, 1), None
        if allowance < _FULL_PAGE:
            # With no reply to go by, assume items of 4 KB.
            limit = max(int(allowance / (self._units_an_item or 1)), 1)
        self._balance -= (charge := min(allowance, _FULL_PAGE))
        return Permit(segment, limit, charge, now)

    def end(self, permit: Permit, now: float, units: float, items: int, size: int) -> None:
        """Settles for a reply of ``items`` items and ``size`` bytes, which cost ``units``."""
        self._let_time_pass(now)
        self._free, self._throttles = max(self._free - units, 0), 0
        most = max(self._free, min(self._rate, _FULL_PAGE))
        self._balance = min(self._balance + permit.charge - units, most)
        if not self._free:
            self._segment_due[permit.segment] = permit.sent_at + units / _SEGMENT_RATE
        if items:  # A few small items are charged a whole unit, so their size may say more.
            self._units_an_item = (units if units > 1 else min(size / _UNIT_BYTES, 1)) / items

    def throttled(self, permit: Permit, now: float) -> bool:
        """Slows down after a throttle. Returns whether that has gone on too long to keep quiet."""
        self._let_time_pass(now)
        if permit.sent_at >= self._halved_at:  # Requests that were out together count as one.
            self._rate = max(self._rate / 2, min(self._full_rate, 1))
            self._halved_at, self._throttles = math.nextafter(now, math.inf), self._throttles + 1
        # It read nothing, but the table needs a second's rest.
        self._free, self._balance = 0, -self._rate
        return self._throttles > _QUIET_THROTTLES

    def _let_time_pass(self, now: float) -> None:
        seconds, self._time = now - self._time, now
        if seconds < math.inf:
            self._balance = min(self._balance + self._rate * seconds, max(self._balance, 0))
            if not self._throttles:
                self._rate = min(
                    self._rate + _RECOVERY * self._full_rate * seconds, self._full_rate
                )
