"""Formats a checkpoint's parked events, as lines for a person or as JSON.

An event is *parked* when it is set aside in the checkpoint because its handler failed. Later events
of the same item are parked behind it untried, to keep them in order. Each has a number, which the
commands show as its ID.
"""

from collections.abc import Iterator, Sequence

from dynapoll._util.text import printable
from dynapoll._util.times import format_time, to_micros
from dynapoll.events import DynamoDbEvent, to_json
from dynapoll.run.parking import ParkingLot
from dynapoll.terminal.console import Cell


def parked_lines(lot: ParkingLot, numbers: Sequence[str]) -> Iterator[list[Cell]]:
    """Yields a heading, and two lines for each event: which one it is, and why it is parked.

    ``numbers`` are the events to show, and must not be empty. A line is a list of texts with
    styles.
    """
    width = max(len("ID"), *map(len, numbers)) + 2
    yield [(f"{'ID':{width}}{'WRITTEN':22}{'ACTION':10}ITEM", "dim")]
    for number in numbers:
        event = lot.event(number)
        item = printable(event.key, 300)
        if event.event_type is not None:
            item += f"  {printable(event.event_type, 100)}"
        yield [
            (f"{printable(number):{width}}", None),
            (f"{_written_at(event) or '':22}", "dim"),
            (f"{printable(event.action or ''):10}{item}", None),
        ]
        if (error := lot.error(number)) is not None:
            why: Cell = (printable(error), "red")
        elif (oldest := lot.oldest_of_item(event)) != number:
            why = (f"Not tried: it waits behind {oldest}, which is of the same item.", "dim")
        else:
            why = ("Not tried yet.", "dim")
        yield [(" " * width, None), why]


def parked_json(lot: ParkingLot, number: str) -> str:
    """Returns one parked event as a line of JSON. Its ``error`` is null if it was never tried."""
    event = lot.event(number)
    return to_json(
        {
            "id": int(number),
            "error": lot.error(number),
            "workflow_id": event.workflow_id,
            "timestamp": event.timestamp,
            "event_type": event.event_type,
            "action": event.action,
            "written_at": event.written_at and event.written_at.isoformat(),
            "record_id": event.record_id,
            "data": event.data,
            "previous": event.previous,
        }
    )


def _written_at(event: DynamoDbEvent) -> str | None:
    return format_time(to_micros(event.written_at), "seconds") if event.written_at else None
