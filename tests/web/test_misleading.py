"""What the viewer once got wrong about calls, endings, outages and its list."""

import random
import time
from decimal import Decimal

from playwright.sync_api import expect

import dynapoll
from dynapoll.presentation.spans import Mark, spans_of
from dynapoll.web import directory
from dynapoll.web.messages import SpanChanges
from tests.support.memory import Gate
from tests.support.servers import run
from tests.web.pages import START, call, item, rows

# With these, only a sweep that something asks for can find a late event.
NO_LOOKING_BACK = {"recheck_after": (), "sweep_every": None}
CALLS = {
    "stuck": (None, ["started", "started", "completed", "started", "failed"]),
    "retried": ("a", ["started", "failed", "retrying", "failed"]),
    "restarted": ("b", ["started", "failed", "started", "completed"]),
    "broken": ("c", ["started", "failure"]),
    "dropped": ("d", ["started", "cancelled"]),
    "refused": ("e", ["started", 503]),
    "fine": ("f", ["started", "OK"]),
}


def test_the_timeline_and_an_error_say_what_happened(dynalite_table, make_viewer, page):
    steps = [(name, id_, status) for name, (id_, statuses) in CALLS.items() for status in statuses]
    error = {"why": 'No "A1"\nin C:\\é', "owed": [Decimal("0.12345678901234567890123")]}
    dynalite_table.put_items(
        call(100 * n, name, status, event_id=id_) for n, (name, id_, status) in enumerate(steps)
    )
    dynalite_table.put_items([item(9000, "workflow_error", error=error)])
    page.goto(make_viewer().url("wf"))
    spans = rows(page, "timeline")
    for width in 380, 720, 1280:
        page.set_viewport_size({"width": width, "height": 1200})
        expect(spans).to_have_text(
            [
                "stuckunpaired",
                "stuck100 ms",
                "stuckfailed 100 ms",
                "2 tries retriedfailed 300 ms",
                "2 tries restarted300 ms",
                "brokenfailed 100 ms",
                "cancelled dropped100 ms",
                "503 refused100 ms",
                "fine100 ms",
            ]
        )
    colours = spans.locator(".bar").evaluate_all("b => b.map(b => getComputedStyle(b).color)")
    assert colours[-1] not in colours[-4:-1]
    spans.nth(3).click()
    expect(page.locator("#items section")).to_have_count(4)
    rows(page).last.click()
    expect(page.locator("#items .problem")).to_contain_text('why: No "A1"\nin C:\\é')
    expect(page.locator("#items .problem")).to_contain_text("owed: [0.12345678901234567890123]")


def test_changes_to_spans_add_up_to_the_whole_in_any_order():
    draw = random.Random(1)
    for _ in range(200):
        marks, changes, shown = [], SpanChanges(), {}
        for n in range(25):
            id_, stage = draw.choice(["", "", "1"]), draw.choice(["start", "update", "end"])
            failed = draw.random() < 0.3
            marks.append(Mark(draw.randrange(9), "a", "x", id_, stage, None, failed, "", f"{n}"))
            changes.add(marks[-1])
            shown |= dict(changes.take())
        assert sorted((s["events"], s["unpaired"]) for s in shown.values() if s) == sorted(
            ([mark.key for mark in span.marks], span.unpaired) for span in spans_of(marks)
        )


def test_each_ending_comes_after_the_late_events_before_it(dynalite_table, make_viewer, page):
    dynalite_table.put_items(item(100 * n, "note") for n in range(1, 10))
    page.goto(make_viewer(**NO_LOOKING_BACK).url("wf"))
    page.get_by_label("Failed or late").check()
    expect(page.locator("#events")).to_have_attribute("data-note", "No event matches.")
    for n, (kind, word) in enumerate([("error", "failed"), ("complete", "completed")]):
        dynalite_table.put_items([call(n, f"c{n}", "failed"), item(1000 + n, f"workflow_{kind}")])
        expect(page.get_by_role("status")).to_have_text(f"ended: {word}")
        assert rows(page).filter(has_text="late").count() == n + 1


def test_after_an_outage_the_pages_show_what_the_table_holds(
    dynalite_table, network, make_viewer, page, monkeypatch
):
    monkeypatch.setattr(directory, "_LEAST_REST", 0.05)
    monkeypatch.setattr(directory, "_REST_FOR_EACH_WORKFLOW", 1000)
    old = [call(100, "old", "started"), item(200, "note"), item(0, "workflow_complete", "gone")]
    dynalite_table.put_items(old)
    viewer = make_viewer(**NO_LOOKING_BACK)
    page.goto(viewer.url("wf"))
    (listing := page.context.new_page()).goto(viewer.url())
    expect(rows(page)).to_have_count(2)
    expect(rows(listing, "workflows")).to_have_count(2)

    def outage(*, delete, put):
        network.is_down = lambda exchange: True
        for tab in page, listing:
            expect(tab.get_by_role("alert")).to_contain_text("InternalServerError")
        table = dynapoll.get_dynamodb_resource(
            config=dynapoll.load_config(endpoint_url=dynalite_table.endpoint_url)
        ).Table(dynalite_table.name)
        for one in delete:
            table.delete_item(Key={name: one[name] for name in ("workflow_id", "timestamp")})
        for one in put:
            table.put_item(Item=one)
        network.is_down = lambda exchange: False
        for tab in page, listing:
            expect(tab.get_by_role("alert")).to_have_count(0)

    outage(delete=[], put=[item(0, "note")])
    expect(rows(page).filter(has_text="late")).to_have_count(1)
    outage(delete=old, put=[call(0, "new", "completed"), item(50, "note")])
    expect(rows(page, "timeline")).to_have_text(["new"])
    expect(rows(page)).to_have_count(2)
    expect(rows(page).filter(has_text="late")).to_have_count(0)
    expect(rows(listing, "workflows").locator(".name")).to_have_text(["wf"])


def test_a_list_with_no_types_names_the_setting(dynalite_table, make_viewer, page):
    dynalite_table.put_items([{"timestamp": 1, "kind": "workflow_complete"}])
    page.goto(make_viewer().url())
    expect(page.get_by_role("alert")).to_contain_text("type_attribute (--type-attribute)")
    assert "type_attribute" in run("ls").stderr
    assert run("ls", "--type-attribute", "kind").stderr == ""
    page.goto(make_viewer(type_attribute="kind").url())
    expect(rows(page, "workflows")).to_contain_text("completed")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_filter_says_that_the_scan_is_still_looking(dynalite_table, network, make_viewer, page):
    dynalite_table.put_items(item(0, "note", name) for name in "ab")
    gate = Gate()
    network.is_down = lambda exchange: network.count("Scan") > 1 and gate.block()
    page.goto(make_viewer().url())
    expect(rows(page, "workflows")).to_have_count(1)
    page.get_by_label("Filter workflows").fill("nothing")
    expect(page.locator("#workflows")).to_have_attribute(
        "data-note", "No match yet. Still looking…"
    )
    gate.open()
    expect(page.locator("#workflows")).to_have_attribute("data-note", "No workflow matches.")


def test_with_no_stream_the_times_go_on(dynalite_table, make_viewer, page):
    dynalite_table.put_items([item(round(time.time() * 1000) - START, "note")])
    page.goto(make_viewer(stream=True).url())
    expect(page.get_by_role("alert")).to_contain_text("by scanning instead")
    took = rows(page, "workflows").locator(".number")
    expect(took).not_to_have_text(took.inner_text())
