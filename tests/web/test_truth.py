"""The viewer's page says only what is so, and agrees with the list."""

import re
import signal
import time

import pytest
from playwright.sync_api import expect

import dynapoll
from dynapoll.web import directory
from tests.support.servers import DYNAPOLL, eventually, process
from tests.support.sse import pollers
from tests.web.pages import START, call, item, keys, rows


def now():
    """As an offset for ``item`` and ``call``."""
    return round(time.time() * 1000) - START


@pytest.mark.parametrize("after", [5, 99])
def test_a_failure_followed_by_clean_up_is_failed(dynalite_table, make_viewer, page, after):
    cleanup = [item(n + 1, "cleanup") for n in range(after)]
    dynalite_table.put_items([item(0, "workflow_error", error_message="No stock"), *cleanup])
    page.goto(make_viewer().url())
    page.get_by_label("State").select_option("Failed")
    expect(rows(page, "workflows")).to_contain_text("workflow_error No stock")
    rows(page, "workflows").click()
    expect(page.locator("#endings")).to_have_text(f"failed, then {after} more events")
    expect(page.get_by_role("status")).to_have_text("ended: failed")


def test_the_list_does_not_guess_at_an_ending_far_back(dynalite_table, make_viewer, page):
    dynalite_table.put_items([item(0, "workflow_error"), *(item(n + 1, "x") for n in range(100))])
    page.goto(make_viewer().url())
    expect(rows(page, "workflows").locator(".badge")).to_have_text("unknown")
    page.get_by_label("State").select_option("Failed")
    expect(page.locator("#workflow-count")).to_contain_text("1 unknown")
    page.get_by_label("State").select_option("Unknown")
    rows(page, "workflows").click()
    expect(page.locator("#endings")).to_have_text("failed, then 100 more events")
    expect(page.get_by_role("status")).to_have_text("ended: failed")


def test_a_retry_is_shown_and_the_list_agrees(dynalite_table, make_viewer, page, monkeypatch):
    monkeypatch.setattr(directory, "_REST_FOR_EACH_WORKFLOW", 1000)
    dynalite_table.put_items([item(0, "note"), item(1, "workflow_error")])
    page.goto(make_viewer().url())
    rows(page, "workflows").filter(has_text="failed").click()
    expect(page.get_by_role("status")).to_have_text("ended: failed")
    dynalite_table.put_items([item(2, "note"), item(3, "workflow_complete")])
    for _ in range(2):
        expect(rows(page)).to_have_count(4)
        expect(page.get_by_role("status")).to_have_text("ended: completed")
        expect(page.locator("#endings")).to_have_text("2 endings: failed, then completed")
        page.reload()
    page.go_back()
    expect(rows(page, "workflows").locator(".badge")).to_have_text("completed")


def test_an_ended_workflow_is_read_only_while_its_tab_is_in_sight(memory, make_viewer, page):
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    memory.put(1, kind="workflow_error")
    page.goto(make_viewer().url("wf"))
    expect(page.get_by_role("status")).to_have_text("ended: failed")
    page.evaluate(hide, True)
    eventually(lambda: not pollers())
    memory.put(2)
    page.evaluate(hide, False)
    expect(keys(page)).to_have_text(["1", "2"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"event_id": 1}, {"event_id": 2}),
        ({"event_id": b"1"}, {"event_id": b"2"}),
        ({"event_id": None, "duration_ms": 300}, {"event_id": None, "duration_ms": 800}),
    ],
    ids=["numbers", "bytes", "durations"],
)
def test_overlapping_calls_keep_their_own_input(dynalite_table, make_viewer, page, first, second):
    dynalite_table.put_items(
        [
            call(0, "get", "started", event_id=first["event_id"], input="apples"),
            call(100, "get", "started", event_id=second["event_id"], input="pears"),
            call(300, "get", "failed", **first),
            call(900, "get", "completed", **second),
        ]
    )
    page.goto(make_viewer().url("wf"))
    calls = rows(page, "timeline").filter(has_text="get")
    expect(calls).to_have_text(["getfailed 300 ms", "get800 ms"])
    calls.first.click()
    expect(page.locator("#items")).to_contain_text("apples")


def test_calls_that_nothing_tells_apart_are_not_paired(dynalite_table, make_viewer, page):
    statuses = ["started", "started", "failed", "completed"]
    dynalite_table.put_items(
        call(100 * n, "get", status, event_id=None, input=f"fruit{n}")
        for n, status in enumerate(statuses)
    )
    page.goto(make_viewer().url("wf"))
    expect(rows(page, "timeline")).to_have_text(["getunpaired", "getunpaired", "getfailed", "get"])
    rows(page, "timeline").nth(2).click()
    expect(page.locator("#items section")).to_have_count(1)


def test_started_running_failed_is_one_failed_call(dynalite_table, make_viewer, page):
    dynalite_table.put_items(
        [
            call(0, "get", "started", input="apples"),
            call(100, "get", "running"),
            call(300, "get", "failed"),
        ]
    )
    page.goto(make_viewer().url("wf"))
    expect(rows(page, "timeline")).to_have_text(["getfailed 300 ms"])
    rows(page).last.click()
    expect(page.locator("#items")).to_contain_text("apples")


@pytest.mark.parametrize(
    "ending", [{"status": "timeout"}, {"status": "FAILED"}, {"status": "gone", "error": "No"}]
)
def test_the_events_and_the_timeline_agree_on_a_failure(dynalite_table, make_viewer, page, ending):
    dynalite_table.put_items([call(0, "get", "started"), call(300, "get", **ending)])
    page.goto(make_viewer().url("wf"))
    for name in "events", "timeline":
        expect(rows(page, name).last.locator(".badge")).to_have_text("failed")


def test_leaving_a_page_ends_all_that_it_started(dynalite_table, make_viewer, page):
    running = call(now() - 100_000, "slow", "started") | {"workflow_id": "running"}
    done = [call(0, "get", "started"), call(6000, "get", "completed")]
    dynalite_table.put_items([running, *done, item(6001, "workflow_complete")])
    page.clock.install()
    page.goto(make_viewer().url())
    page.get_by_title("running").click()
    expect(rows(page, "timeline").last).to_have_text("slowrunning")
    page.go_back()
    page.get_by_title("wf").click()
    expect(page.get_by_role("status")).to_have_text("ended: completed")
    page.evaluate(
        """() => {
            window.seen = new Set();
            const note = () => seen.add(axis.textContent).add(extent.textContent);
            new MutationObserver(note).observe(document.body, { childList: true, subtree: true });
            note();
        }"""
    )
    page.clock.run_for(2000)
    axis, extent = page.evaluate("[...seen]")
    assert (axis, extent[-5:]) == ("0 s1 s2 s3 s4 s5 s", "6.0 s")


def test_a_suspended_viewer_gets_a_warning_until_it_goes_on(dynalite_table, page):
    dynalite_table.put(1)
    with process([*DYNAPOLL, "ui"]) as viewer:
        page.goto(url := viewer.stdout.readline().strip())
        (other := page.context.new_page()).goto(f"{url}#workflow=wf")
        expect(other.get_by_role("status")).to_have_text("live")
        expect(page.locator("#scanned")).to_contain_text("Scanned")
        viewer.send_signal(signal.SIGSTOP)
        expect(page.get_by_role("alert")).to_contain_text("Is it still running?")
        expect(page.locator("#scanned")).to_have_text("Out of date")
        expect(other.get_by_role("status")).to_have_text("reconnecting")
        viewer.send_signal(signal.SIGCONT)
        expect(other.get_by_role("status")).to_have_text("live")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_scan_goes_on_where_an_outage_stopped_it(
    dynalite_table, network, make_viewer, page, monkeypatch
):
    monkeypatch.setattr(directory, "_REST_FOR_EACH_WORKFLOW", 1000)
    dynalite_table.put_items(item(0, "workflow_complete", f"wf{n}") for n in range(10))
    network.is_down = lambda exchange: network.count("Query") > 4
    page.goto(make_viewer().url())
    expect(page.get_by_role("alert")).to_contain_text("InternalServerError")
    expect(rows(page, "workflows")).to_have_count(4)
    network.requests.clear()
    network.is_down = lambda exchange: False
    expect(rows(page, "workflows")).to_have_count(10)
    expect(page.get_by_role("alert")).to_have_count(0)
    assert network.count("Query") == 6


def test_in_an_outage_an_open_call_is_unknown(dynalite_table, network, make_viewer, page):
    dynalite_table.put_items([call(now(), "get", "started")])
    page.goto(make_viewer().url("wf"))
    for is_down, word in (False, "running"), (True, "unknown"), (False, "running"):
        network.is_down = lambda exchange, is_down=is_down: is_down
        expect(rows(page, "timeline").last).to_have_text(f"get{word}")
        expect(page.get_by_role("alert")).to_have_count(int(is_down))


@pytest.mark.parametrize("via_list", [True, False])
@pytest.mark.parametrize(("id_type", "sort_key"), [("N", "timestamp"), ("S", "seq")])
def test_a_workflow_is_opened_by_the_tables_own_keys(
    dynapoll_table, make_viewer, page, id_type, sort_key, via_list
):
    table = dynapoll.get_dynamodb_resource().create_table(
        TableName="other",
        KeySchema=[
            {"AttributeName": "workflow_id", "KeyType": "HASH"},
            {"AttributeName": sort_key, "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[
            {"AttributeName": "workflow_id", "AttributeType": id_type},
            {"AttributeName": sort_key, "AttributeType": "N"},
        ],
        BillingMode="PAY_PER_REQUEST",
    )
    for n in 1, 2, 3:
        table.put_item(
            Item={"workflow_id": {"N": 7, "S": "7"}[id_type], "timestamp": 5, sort_key: n}
        )
    page.goto(make_viewer(table_name="other").url(None if via_list else "7"))
    if via_list:
        rows(page, "workflows").click()
    expect(keys(page)).to_have_text(["1", "2", "3"])


def test_a_running_workflow_lasts_until_now(dynalite_table, make_viewer, page):
    dynalite_table.put_items([item(now() - 3 * 3_600_000 - 1000, "note")])
    page.goto(make_viewer().url())
    expect(rows(page, "workflows").locator(".number")).to_have_text(re.compile(r"^3 h \d min"))
    rows(page, "workflows").click()
    expect(page.locator("#extent")).to_contain_text("· 3 h")


def test_the_page_says_why_it_stopped_on_random_keys(dynalite_table, make_viewer, page):
    dynalite_table.remake(sort_key_format="iso")
    dynalite_table.put(*(f"{n:08x}-0000-4000-8000-000000000000" for n in range(10)))
    page.goto(make_viewer(remembered=5).url("wf"))
    expect(page.locator("#problem")).to_contain_text("don't grow with time")
