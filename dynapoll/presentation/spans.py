"""Pairs events into the spans that a timeline draws.

A span is one agent's run or one tool call, from its start to its end. A mark is the little that
pairing needs to know of one event, so that whole items needn't be kept. Marks are paired by
``event_id`` if they have one, and otherwise by agent and name. If calls of one name overlap, the
reported duration decides. Failing that they are left unpaired, because a wrong pair would show a
failure with another call's input.
"""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import attrs

from dynapoll.events import AgentSpanEvent, DynamoDbEvent, ToolCallEvent, to_json
from dynapoll.presentation.outline import (
    GOOD_STATUSES,
    call_name,
    reported_seconds,
    status_of,
    went_wrong,
)

Stage = Literal["start", "update", "end"]

# Any other status ends a call.
_STAGES: dict[str, Stage] = {
    "started": "start",
    "pending": "update",
    "queued": "update",
    "running": "update",
    "in_progress": "update",
    "retrying": "update",
}
# A reported duration can't tell apart calls that started within this many seconds of each other.
_NOISE = 0.005


class Mark(NamedTuple):
    """What pairing needs to know of one event.

    ``at`` is its time and ``took`` its reported duration, both in seconds. ``call`` is the tool
    call's name, or ``None`` for an agent's own start or end. ``pairs_by`` is a digest of the
    ``event_id``, and is empty if the event has none. ``key`` sorts as the event's sort key does.
    ``odd_status`` is an end's status if that is neither a known success nor a failure.
    """

    at: float
    agent: str
    call: str | None
    pairs_by: str
    stage: Stage
    took: float | None
    failed: bool
    odd_status: str
    key: Any

    @property
    def group(self) -> object:
        """Marks can be paired only if this is the same for them."""
        return self.pairs_by or (self.agent, self.call)


@attrs.define
class Span:
    """One agent's run or one tool call. ``call`` is ``None`` for an agent's run.

    ``end`` is ``None`` if no end has been found. ``has_start`` is False if no starting event was
    seen, so that ``start`` is a guess. ``unpaired`` says that the call may have ended, but that
    nothing tells which of several ends is its own.
    """

    agent: str
    call: str | None
    start: float
    end: float | None = None
    failed: bool = False
    has_start: bool = False
    unpaired: bool = False
    tries: int = 1
    marks: list[Mark] = attrs.Factory(list)

    @property
    def odd_status(self) -> str:
        return self.marks[-1].odd_status

    @property
    def remark(self) -> str:
        """What else a row must say, such as "cancelled" or "2 tries". It may be empty."""
        return f"{self.odd_status} {f'{self.tries} tries' * (self.tries > 1)}".strip()


def mark_of(event: DynamoDbEvent, at: float, key: object) -> Mark | None:
    """Returns the mark of an event whose time is ``at``, or ``None`` if it isn't part of a span."""
    pairs_by = ""
    if isinstance(event, ToolCallEvent):
        call: str | None = (call_name(event) or "tool call")[:100]
        stage = _STAGES.get(status_of(event), "end")
        if (event_id := event.data.get("event_id")) not in (None, ""):
            # A digest, since an id may be long. The number 7 and the text "7" are the same id.
            text = event_id if isinstance(event_id, str) else to_json(event_id)
            pairs_by = blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    elif isinstance(event, AgentSpanEvent):
        call, stage = None, "start" if event.event_type == "agent_start" else "end"
    else:
        return None
    agent = (event.agent_name or "(no agent)")[:100]
    failed, status = went_wrong(event), status_of(event)
    odd = "" if stage != "end" or failed or status in GOOD_STATUSES else status[:30]
    return Mark(at, agent, call, pairs_by, stage, reported_seconds(event), failed, odd, key)


def spans_of(marks: Iterable[Mark]) -> list[Span]:
    """Pairs marks in any order. An end with no start reaches back by its reported duration."""
    spans: list[Span] = []
    groups: defaultdict[object, _Group] = defaultdict(_Group)
    # Sorted, since an end may have been delivered before its late start.
    in_order = sorted(marks, key=lambda mark: (mark.at, mark.key))
    for mark, spare in zip(in_order, _spare_ends(in_order), strict=True):
        group = groups[mark.group]
        span = group.find_by_id(mark) if mark.pairs_by else group.find_by_name(mark, spare)
        if span is None:
            start = mark.at - (mark.took or 0) if mark.stage == "end" else mark.at
            spans.append(span := Span(mark.agent, mark.call, start))
            group.spans.append(span)
        span.tries += span.failed and span.end is not None
        span.has_start |= mark.stage == "start"
        span.end, span.failed = mark.at if mark.stage == "end" else None, mark.failed
        span.marks.append(mark)
        # A call with an id can go on: it may be tried again, or its status may not be the last.
        if span.end is not None and not (mark.pairs_by and (span.has_start or span.failed)):
            group.spans = [other for other in group.spans if other is not span]
    return sorted(spans, key=lambda span: (span.start, span.call is not None))


def _spare_ends(marks: list[Mark]) -> list[int | None]:
    """For each mark, counts the later ends in its group that no later start accounts for.

    The count is ``None`` if the group has no later end at all.
    """
    counts: dict[object, int] = {}
    found = []
    for mark in reversed(marks):
        found.append(count := counts.get(mark.group))
        if mark.stage == "end":
            counts[mark.group] = (count or 0) + 1
        elif mark.stage == "start" and count:
            counts[mark.group] = count - 1
    return found[::-1]


@attrs.define
class _Group:
    """The spans that share one id or, for marks with no id, one agent and name.

    ``spans`` has only those that a later mark may still belong to, oldest first.
    """

    spans: list[Span] = attrs.Factory(list)
    # How many ends are still to come for the spans that were left unpaired.
    owed: int = 0

    def find_by_id(self, mark: Mark) -> Span | None:
        """Returns the span that a mark with an id continues, or ``None`` if it begins a new one."""
        # Agents that count their own calls use the same ids, and an end may not repeat the names.
        named = [span for span in self.spans if (span.agent, span.call) == (mark.agent, mark.call)]
        if mark.stage == "start":
            found = [
                span
                for span in named[-1:]
                if not span.has_start or span.failed or span.marks[-1].stage == "update"
            ]
        else:
            found = named or [span for span in self.spans if span.end is None]
        # A status that we don't know mustn't hide the failure before it.
        is_over = found and found[-1].failed and found[-1].end is not None and mark.odd_status
        return found[-1] if found and not is_over else None

    def find_by_name(self, mark: Mark, spare_ends: int | None) -> Span | None:
        """Returns the span that a mark with no id continues, or ``None`` if it begins a new one.

        An end that could belong to several calls leaves them all unpaired. Later ends are then not
        paired either, until there has been one for each of those calls. But if later calls end and
        too few ``spare_ends`` come for all, the oldest calls are taken to be those that never end.
        """
        if mark.stage != "end":
            # "queued" and then "started" is one call, and "started" twice is two.
            goes_on = self.spans and self.spans[-1].has_start == (mark.stage == "update")
            return self.spans[-1] if goes_on else None
        if not self.owed:
            if len(self.spans) > 1 and (span := self._find_by_duration(mark)):
                return span
            if spare_ends is not None and mark.call is not None:
                while len(self.spans) > spare_ends + 1:
                    self.spans.pop(0).unpaired = True
            # An agent that starts again has nested, or its first run has died.
            if len(self.spans) < 2 or mark.call is None:
                return self.spans[-1] if self.spans else None
        for span in self.spans:
            span.unpaired = True
        self.owed, self.spans = self.owed + len(self.spans) - 1, []
        return None

    def _find_by_duration(self, mark: Mark) -> Span | None:
        """Returns the span whose start fits the reported duration by far the best, if any."""
        if mark.took is None:
            return None
        misses = [abs(mark.at - mark.took - span.start) for span in self.spans]
        best, second = sorted(misses)[:2]
        return self.spans[misses.index(best)] if second > 2 * best + _NOISE else None
