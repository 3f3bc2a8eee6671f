"""What a reader needs is on the viewer's page, at any width, and can be found and copied."""

import json
import re

import pytest
from playwright.sync_api import expect

import dynapoll
from dynapoll.web import directory
from tests.support.memory import Gate
from tests.web.pages import call, copied, copy_buttons, item, keys, rows

WIDTHS = [380, 680, 720, 900, 1280]
UUID = "0b6f2a4e-9c1d-4f7a-8e35-5d2c7b90a1f3"
DAY = 86_400_000


def is_whole(scope, text):
    """Whether the text is on the screen, and nothing around it cuts it short."""
    found = scope.get_by_text(text).first
    expect(found).to_be_in_viewport(ratio=0.99)
    return found.evaluate(
        """text => [text, ...text.children].every((part) =>
            part.scrollWidth <= part.clientWidth && part.scrollHeight <= part.clientHeight + 1)"""
    )


@pytest.mark.parametrize("width", WIDTHS)
def test_every_width_shows_the_id_date_error_and_scan(dynalite_table, make_viewer, page, width):
    name = UUID if width < 720 else f"order-fulfilment-{UUID}"
    failed = [call(0, "get", "started"), call(300, "get", "failed")]
    failed.append(item(400, "workflow_error", error_message="No stock"))
    dynalite_table.put_items(event | {"workflow_id": name} for event in failed)
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(make_viewer().url())
    for text in name, "1 Jan 2026, 09:00:00", "No stock", "failed":
        assert is_whole(rows(page, "workflows"), text), text
    assert is_whole(page, "next in")
    rows(page, "workflows").click()
    assert is_whole(page.locator("#workflow-view"), name)
    for list_name in "timeline", "events":
        assert is_whole(rows(page, list_name), "failed")
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_follow_button_covers_no_row_and_goes_at_the_end(dynalite_table, make_viewer, page):
    dynalite_table.put_items(item(n, "note") for n in range(60))
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(make_viewer().url("wf"))
    expect(page.locator("#event-count")).to_have_text("60")
    page.keyboard.press("Home")
    button = page.get_by_role("button", name="Follow the newest")
    expect(button).to_be_in_viewport(ratio=1)
    box = button.bounding_box()
    assert box["y"] + box["height"] <= page.locator("#events").bounding_box()["y"]
    dynalite_table.put_items([item(60, "workflow_complete")])
    expect(button).to_be_hidden()


@pytest.mark.parametrize("name", ["timeline", "events"])
def test_enter_keeps_the_focus_in_a_narrow_window(dynalite_table, make_viewer, page, name):
    dynalite_table.put_items([call(0, "first", "completed"), call(1, "second", "completed")])
    page.set_viewport_size({"width": 900, "height": 700})
    page.goto(make_viewer().url("wf"))
    expect(rows(page)).to_have_count(2)
    page.locator(f"#{name}").focus()
    for key, title in ("Enter", "second"), ("ArrowUp", "first"):
        page.keyboard.press(key)
        expect(page.locator("#detail-title")).to_have_text(title)
        expect(rows(page, name).filter(has_text=title)).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(page.locator(f"#{name}")).to_be_focused()


def test_the_lists_filter_matches_what_is_shown(dynalite_table, make_viewer, page):
    # "May" mustn't be read with the date beside it, as "May 1".
    failure = item(0, "workflow_error", "a", error_message="Due in May")
    dynalite_table.put_items([failure, item(DAY, "market", "b")])
    page.goto(make_viewer().url())
    for words, name in {"failed": "a", "running": "b", "1 Jan": "a", "2026-01-02": "b"}.items():
        page.get_by_label("Filter workflows").fill(words)
        expect(rows(page, "workflows").locator(".name")).to_have_text([name])
    for words in "2 jan 2026", "2 market":
        page.get_by_label("Filter workflows").fill(words)
        expect(rows(page, "workflows").locator(".name")).to_have_text(["b"])


def test_the_events_filter_matches_what_is_shown(dynalite_table, make_viewer, page):
    slow = call(0, "get", "timeout", system="shop", duration_ms=1500)
    dynalite_table.put_items([slow, item(DAY + 2, "note", sql='SELECT "a"\nFROM b')])
    page.goto(make_viewer(sweep_every=0.1).url("wf"))
    expect(rows(page)).to_have_count(2)
    dynalite_table.put_items([item(1, "note", qty=2)])
    found_by = {"late": 1, "failed": 0, "2 Jan": 2, "shop.get": 0, '"a" from': 2, "1.5 s": 0}
    for words, offset in (found_by | {"09:00:00.001": 1, "qty=2": 1}).items():
        page.get_by_label("Filter events").fill(words)
        expect(keys(page)).to_have_text([f"09:00:00.00{offset}"])


def test_each_field_is_read_and_copied_as_it_was_written(dynalite_table, make_viewer, page):
    texts = {"sql": 'SELECT "é"\n\tFROM t -- \\n', "body": '{"a": "b\\"c"}'}
    given = {**texts, "big": 10**37 + 1}
    dynalite_table.put_items([item(0, "note", input=given, many=list(range(5000)))])
    page.goto(make_viewer().url("wf"))
    rows(page).click()
    for name, value in given.items():
        assert str(value) in page.locator("#items").inner_text()
        assert copied(copy_buttons(page, name)) == str(value)
    assert json.loads(copied(copy_buttons(page, "input"))) == given
    # A long list is drawn only once it is opened.
    expect(page.locator("#items")).not_to_contain_text("4999")
    page.locator("summary", has_text="many").click()
    expect(page.locator("#items")).to_contain_text("4999")


def test_numeric_ids_sort_as_numbers(dynalite_table, make_viewer, page):
    names = ["-3", "1.25", "1.5", "2", "10", "job-9", "job-10"]
    dynalite_table.put_items({"workflow_id": name, "timestamp": 1} for name in names)
    page.goto(make_viewer().url())
    expect(rows(page, "workflows").locator(".name")).to_have_text(names)


def test_the_list_says_that_a_scan_is_running_and_when_the_next_is_due(
    dynalite_table, network, make_viewer, page, monkeypatch
):
    monkeypatch.setattr(directory, "_REST_FOR_EACH_WORKFLOW", 300)
    dynalite_table.put_items(item(0, "workflow_complete", name) for name in "ab")
    page.goto(make_viewer().url())
    status, gate = page.locator("#scanned"), Gate()
    expect(status).to_have_text(re.compile(r"Scanned .* · next in (10|9) min"))
    scans = network.count("Scan")
    network.is_down = lambda exchange: network.count("Scan") > scans + 1 and gate.block()
    page.get_by_role("button", name="Scan now").click()
    expect(status).to_have_text("Scanning… 1 found")
    gate.open()
    expect(status).to_contain_text("Scanned just now")


def test_with_the_stream_the_list_is_live_without_scans(dynapoll_table, make_viewer, page):
    dynapoll_table.put(item(0, "note", "old"))
    page.goto(make_viewer(stream=True).url())
    listed = rows(page, "workflows")
    expect(page.locator("#scanned")).to_have_text("Live from the stream")
    dynapoll_table.put(item(5, "note", "new"), item(6, "workflow_error", "old"))
    expect(listed).to_have_text([re.compile("^runningnew"), re.compile("^failedold")])
    key = {name: item(5, "note", "new")[name] for name in ("workflow_id", "timestamp")}
    dynapoll.get_dynamodb_resource().Table(dynapoll_table.name).delete_item(Key=key)
    expect(listed.locator(".name")).to_have_text(["old"])
    expect(page.locator("#scanned")).to_have_text("Live from the stream")
