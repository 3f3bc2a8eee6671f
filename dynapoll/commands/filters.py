"""Chooses the events that ``tail`` prints, and explains afterwards what was hidden.

An event can be hidden by the KEY of ``tail KEY --all``, or by ``--type`` or ``--where``. Filters
never change when a run ends.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import attrs

from dynapoll._util.text import printable, quoted
from dynapoll.commands.following import FollowRequest
from dynapoll.commands.where import MISSING
from dynapoll.events import DynamoDbEvent, id_text, is_removal
from dynapoll.events.filtering import type_filter
from dynapoll.terminal.differences import spell
from dynapoll.terminal.summary import counted


class Filters:
    """The filters of one run of ``tail``, with counts of the events that they have hidden.

    ``types`` has the values of ``--type``, each of which may be a list with commas.
    """

    def __init__(self, request: FollowRequest, types: Iterable[str]) -> None:
        self._request = request
        given = list(types)
        self.types = type_filter(",".join(given) if given else None, request.config)
        # The events that were hidden, by the first filter that each failed.
        self._hidden: Counter[str] = Counter()
        # The next two explain why nothing matched. This is another key that was written to.
        self._other_key = ""
        # For each --where that no event has met yet, by its position, the last value that was seen.
        self._unmet = dict.fromkeys(range(len(request.where)), MISSING)

    def admit(self, event: DynamoDbEvent) -> bool:
        """Returns whether to print the event, and counts it if not. Call it once for each event."""
        partition = self._request.partition
        if partition is not None and not partition.holds_for(event):
            self._other_key = id_text(event.workflow_id)
            self._hidden["key"] += 1
        elif (self.types and not self.types.matches(event)) or not self._all_hold(event):
            self._hidden["flags"] += 1
        else:
            return True
        return False

    def _all_hold(self, event: DynamoDbEvent) -> bool:
        """Returns whether every ``--where`` holds, and notes the values that failed one."""
        # As with --type, the removed item is tested only if --actions asked for removals.
        if is_removal(event) and event.previous and self._request.config.actions:
            event = attrs.evolve(event, data=event.previous)
        all_hold = True
        for index, condition in enumerate(self._request.where):
            if condition.accepts(found := condition.value_in(event)):
                self._unmet.pop(index, None)
                continue
            all_hold = False
            if found is not MISSING and index in self._unmet:
                self._unmet[index] = found
        return all_hold

    def account(self) -> Iterator[str]:
        """Yields a sentence for the summary about each kind of event that was hidden."""
        if count := self._hidden["key"]:
            yield f"Hidden: {counted(count, 'event')} of other keys."
        if count := self._hidden["flags"]:
            yield f"Hidden: {counted(count, 'event')} that didn't match --type or --where."

    def why_none_matched(self, place: str) -> str | None:
        """``place`` says what was followed, in words such as "of job-1 in workflow-events"."""
        if self._hidden["flags"]:
            return f"No event {place} matched --type or --where.{self._explain_unmet()}"
        if self._hidden["key"]:
            return f"Found no events {place}, only of other keys such as {quoted(self._other_key)}."
        return None

    def _explain_unmet(self) -> str:
        if not self._unmet or self.types:
            return ""
        index, found = next(iter(self._unmet.items()))
        name = self._request.where[index].name.strip()
        if found is not MISSING:
            return f" The last value of {quoted(name)} was {printable(spell(found), 100)}."
        if name.startswith("previous."):
            return f" None had {quoted(name)}, which needs --all and a stream with old images."
        return f" None had {quoted(name)}."
