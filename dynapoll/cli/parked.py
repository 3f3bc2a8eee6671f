"""Formats a checkpoint's parked events. The commands show each one's number as its ID."""

from collections.abc import Iterator, Sequence

from dynapoll._util.text import printable
from dynapoll._util.times import format_time, to_micros
from dynapoll.commands.tail import envelope_of
from dynapoll.events import to_json
from dynapoll.run.parking import ParkingLot
from dynapoll.run.state import TAKEN
from dynapoll.terminal.console import Cell


def parked_lines(lot: ParkingLot, numbers: Sequence[str]) -> Iterator[list[Cell]]:
    """Yields a heading, and for each event which it is, why it is parked, and who has taken it.

    ``numbers`` are the events to show, and must not be empty.
    """
    width = max(len("ID"), *map(len, numbers)) + 2
    yield [(f"{'ID':{width}}{'WRITTEN':22}{'ACTION':10}ITEM", "dim")]
    for number in numbers:
        event = lot.event(number)
        written = format_time(to_micros(event.written_at), "seconds") if event.written_at else ""
        item = printable(event.key, 300)
        if event.event_type is not None:
            item += f"  {printable(event.event_type, 100)}"
        if event.generation:
            item += f"  (generation {event.generation})"
        yield [
            (f"{printable(number):{width}}", None),
            (f"{written:22}", "dim"),
            (f"{printable(event.action or ''):10}{item}", None),
        ]
        if (error := lot.error(number)) is not None:
            why: Cell = (printable(error), "red")
        elif (oldest := lot.before(event)[0].number) != number:
            why = (f"It hasn't failed: it waits behind {oldest}, which is of the same item.", "dim")
        else:
            why = ("It hasn't failed: it waits for the next try.", "dim")
        yield [(" " * width, None), why]
        if names := _takers(lot, number):
            yield [(" " * width, None), (f"Already taken by {printable(', '.join(names))}.", "dim")]


def parked_json(lot: ParkingLot, number: str) -> str:
    """Returns one parked event as a line of JSON. Its ``error`` is null if it only waits."""
    about = {"id": int(number), "error": lot.error(number), "taken_by": _takers(lot, number)}
    return to_json(about | envelope_of(lot.event(number)))


def _takers(lot: ParkingLot, number: str) -> list[str]:
    return list(lot.stored[number].get(TAKEN, []))
