"""The viewer's page, in Chromium."""

import json
import re
from decimal import Decimal
from itertools import islice

import pytest
from playwright.sync_api import expect

import dynapoll
from dynapoll.web.viewer import MOST_STREAMS
from tests.support.servers import DYNAPOLL, ROOT, eventually, process
from tests.support.sse import get, pollers
from tests.web.pages import call, copied, copy_buttons, item, keys, rows

MARKUP = "<img src=x onerror=alert(1)></script>\r\n\r\ndata: /../?a=b&c+%2F#\"'é"


def test_it_waits_then_grows_live_then_ends(dynapoll_table, make_viewer, page):
    page.goto(make_viewer().url("wf"))
    state, timeline = page.get_by_role("status"), rows(page, "timeline")
    expect(state).to_have_text("waiting")
    dynapoll_table.put(item(0, "agent_start", agent_name="triage"), call(100, "search", "started"))
    expect(timeline).to_have_text([re.compile("^triage"), re.compile("^search")])
    expect(state).to_have_text("live")

    dynapoll_table.put(item(900, "agent_end", agent_name="triage"))
    expect(timeline.first).to_contain_text("900 ms")
    dynapoll_table.put(call(600, "search", "failed", error_message="No index"))
    dynapoll_table.put(item(1000, "workflow_error"))
    expect(state).to_have_text("ended: failed")
    expect(timeline.last).to_have_text("searchlate failed 500 ms")
    expect(keys(page)).to_have_text([f"09:00:0{seconds:.3f}" for seconds in (0, 0.1, 0.6, 0.9, 1)])
    expect(rows(page).nth(2)).to_contain_text("late failed search No index")
    agent, search = (bar.bounding_box() for bar in timeline.locator(".bar").all())
    assert search["width"] / agent["width"] == pytest.approx(5 / 9, abs=0.01)
    assert (search["x"] - agent["x"]) / agent["width"] == pytest.approx(1 / 9, abs=0.01)


def test_a_click_shows_whole_items_and_a_reload_keeps_them(dynapoll_table, make_viewer, page):
    given = {"big": 10**37 + 1, "exact": Decimal("0.1" + "0" * 30 + "7"), "text": 'a\n"b"\\n: {é}'}
    error = "Traceback\n" + "x" * 5000 + " the end"
    items = [call(0, "pay", "started", input=given), call(5, "pay", "failed", error_message=error)]
    dynapoll_table.put(*items, item(9, "note", empty=[{}, []], log="a\n" * 100_000))
    page.goto(make_viewer().url("wf"))
    rows(page, "timeline").last.click()
    for _ in range(2):
        expect(page.locator("#detail .problem")).to_have_text(error)
        shown = map(copied, copy_buttons(page).all())
        assert [json.loads(text, parse_float=Decimal) for text in shown] == items
        page.reload()
    rows(page).nth(2).click()
    assert json.loads(copied(copy_buttons(page, "empty"))) == [{}, []]
    assert json.loads(copied(copy_buttons(page)))["log"] == "a\n" * 100_000
    assert page.locator("#items *").count() < 1000


def test_markup_in_an_id_or_an_item_stays_text(dynapoll_table, make_viewer, page):
    named = dict.fromkeys(["agent_name", "operation", "error", MARKUP], MARKUP)
    dynapoll_table.put(item(0, "tool_call", MARKUP, **named), item(1, MARKUP, MARKUP))
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    viewer = make_viewer()
    page.goto(viewer.url())
    rows(page, "workflows").click()
    rows(page).first.click()
    page.reload()
    expect(page.locator("#items")).to_contain_text("<img src=x")
    assert page.locator("#workflow-id").text_content() == MARKUP
    assert json.loads(copied(copy_buttons(page)))[MARKUP] == MARKUP
    assert page.locator("img:not([src='icon.svg'])").count() == 0
    assert all(url.startswith(viewer.url()) for url in asked)
    page.goto("about:blank")
    page.goto(viewer.url(MARKUP))
    expect(rows(page)).to_have_count(2)


def test_a_cut_connection_with_a_late_event_meanwhile_shows_each_once(memory, make_viewer, page):
    viewer = make_viewer()
    connections, is_down = [], False

    def admit(connection, address):
        connections.append(connection)
        return not is_down

    viewer.verify_request = admit
    memory.put(10, 30)
    page.goto(viewer.url("wf"))
    expect(keys(page)).to_have_text(["10", "30"])
    is_down = True
    for connection in connections:
        viewer.shutdown_request(connection)
    expect(page.get_by_role("status")).to_have_text("reconnecting")
    memory.put(20, 40)
    is_down = False
    expect(rows(page)).to_have_text(["10note", "20notelate", "30note", "40note"])
    expect(page.get_by_role("status")).to_have_text("live")


def test_it_follows_the_newest_until_you_scroll_away(memory, make_viewer, page):
    memory.put(*range(1000, 3000, 2))
    page.goto(make_viewer(sweep_every=0.1).url("wf"))
    newest = page.get_by_role("button", name="Follow the newest")
    memory.put(3000)
    expect(page.get_by_title("3000")).to_be_in_viewport()
    expect(newest).to_be_hidden()
    expect(page.locator("#timeline-panel")).to_be_hidden()
    assert rows(page).count() < 100

    page.locator("#events").evaluate("list => list.scrollTop = 28 * 500")
    expect(newest).to_be_visible()
    place = page.get_by_title("2000").bounding_box()
    memory.put(1001, 3002)
    expect(page.locator("#event-count")).to_have_text("1,003")
    assert page.get_by_title("2000").bounding_box() == place
    newest.click()
    memory.put(3004)
    expect(page.get_by_title("3004")).to_be_in_viewport()

    page.locator("#events").evaluate("list => list.scrollTop = 28 * 500")
    expect(newest).to_be_visible()
    page.get_by_label("Failed or late").check()
    expect(page.get_by_title("1001")).to_be_in_viewport()
    page.get_by_title("1001").click()
    page.get_by_label("Failed or late").uncheck()
    expect(page.get_by_title("1002")).to_be_in_viewport()


def test_a_long_timeline_follows_whichever_agent_is_at_work(dynalite_table, make_viewer, page):
    hours = 7_200_000
    helper = [
        call(hours + n * 1000, f"step{n}", "completed") | {"agent_name": "helper"}
        for n in range(70)
    ]
    dynalite_table.put_items([call(0, "plan", "completed"), *helper])
    page.goto(make_viewer().url("wf"))
    expect(page.get_by_title("step69")).to_be_in_viewport()
    expect(page.locator("#axis")).to_contain_text("2:01:0")
    dynalite_table.put_items([call(hours + 99_000, "answer", "completed")])
    expect(page.get_by_title("answer")).to_be_in_viewport()

    page.get_by_title("step69").click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#detail-title")).to_have_text("answer")


def test_a_call_that_hung_reaches_to_the_last_event(dynapoll_table, make_viewer, page):
    dynapoll_table.put(call(0, "hang", "started"), item(300_000, "workflow_error"))
    page.goto(make_viewer().url("wf"))
    expect(rows(page, "timeline").last).to_have_text("hangunfinished")
    expect(page.locator("#axis")).to_contain_text("04:00")


def test_the_list_filters_and_back_returns_to_it_by_keyboard(dynapoll_table, make_viewer, page):
    dynapoll_table.put(
        item(0, "note", "order-old"),
        item(1500, "workflow_error", "order-old", error="Out of stock"),
        item(9000, "note", "order-new", text="Café"),
        item(9001, "note", "order-new", status="failed"),
        item(9002, "note", "order-new"),
        item(5000, "workflow_complete", "refund"),
    )
    page.goto(make_viewer().url())
    listed, press = rows(page, "workflows"), page.keyboard.press
    expect(listed.locator(".name")).to_have_text(["order-new", "refund", "order-old"])
    expect(listed.last).to_have_text(
        "failedorder-oldworkflow_error Out of stock1 Jan 2026, 09:00:001.5 s"
    )
    page.get_by_label("State").select_option("Completed")
    expect(listed.locator(".name")).to_have_text(["refund"])
    page.get_by_label("State").select_option("")
    page.keyboard.type("/ ORDER")
    expect(listed).to_have_count(2)
    for key in "ArrowDown", "ArrowDown", "Enter":
        press(key)
    expect(rows(page)).to_have_count(3)
    for key in "Home", "Enter", "ArrowDown":
        press(key)
    expect(page.locator("#items")).to_contain_text("status failed")
    press("Escape")
    expect(page.locator("#detail")).to_be_hidden()
    page.get_by_label("Failed or late").check()
    expect(keys(page)).to_have_text(["09:00:09.001"])
    page.get_by_label("Failed or late").uncheck()
    page.keyboard.type("/CAFÉ")
    expect(keys(page)).to_have_text(["09:00:09.000"])

    expect(page.get_by_role("link", name="Workflows")).to_have_attribute(
        "href", re.compile("ORDER")
    )
    page.go_back()
    expect(listed).to_have_count(2)
    eventually(lambda: not pollers())
    dynapoll_table.put(item(9500, "note", "order-newest"))
    expect(listed.first).to_contain_text("order-newest")


def test_errors_are_shown_in_our_words_until_they_are_mended(dynapoll_table, make_viewer, page):
    viewer = make_viewer(table_name="not-yet", max_backoff=0.1)
    for workflow in None, "wf":
        page.goto(viewer.url(workflow))
        expect(page.get_by_role("alert")).to_contain_text("dynapoll init")
    expect(page.get_by_role("status")).to_have_text("retrying")
    dynapoll.create_table(table_name="not-yet")
    expect(page.get_by_role("status")).to_have_text("waiting")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.goto(viewer.url(" "))
    expect(page.get_by_role("alert")).to_contain_text("id is empty")


def test_a_tab_too_many_says_so_and_takes_a_place_once_it_is_free(memory, make_viewer, page, stack):
    viewer = make_viewer()
    others = [
        stack.enter_context(get(f"{viewer.url()}events?workflow=wf")) for _ in range(MOST_STREAMS)
    ]
    page.goto(viewer.url("wf"))
    expect(page.get_by_role("alert")).to_contain_text("Close another tab")
    for other in others:
        other.close()
    expect(page.get_by_role("status")).to_have_text("waiting")
    page.close()
    eventually(lambda: not pollers())


def test_a_table_with_other_keys_and_no_agents_is_useful(dynalite_table, make_viewer, page):
    table = dynapoll.get_dynamodb_resource().create_table(
        TableName=f"{dynalite_table.name}-other",
        KeySchema=[
            {"AttributeName": "run", "KeyType": "HASH"},
            {"AttributeName": "step", "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[
            {"AttributeName": "run", "AttributeType": "N"},
            {"AttributeName": "step", "AttributeType": "S"},
        ],
        BillingMode="PAY_PER_REQUEST",
    )
    eventually(lambda: table.reload() or table.table_status == "ACTIVE")
    for step in "b", "B", "a":
        table.put_item(Item={"run": 7, "step": step, "qty": 2})
    page.goto(make_viewer(table_name=table.name).url())
    rows(page, "workflows").click()
    expect(rows(page)).to_have_text(["B qty=2", "a qty=2", "b qty=2"])


def test_the_demo_fits_a_narrow_window_in_light_and_dark(page):
    page.set_viewport_size({"width": 360, "height": 640})
    fits = "document.documentElement.scrollWidth <= innerWidth"
    colour = "getComputedStyle(document.documentElement).backgroundColor"
    with process([*DYNAPOLL, "demo", "--ui"]) as demo:
        page.goto(demo.stdout.readline().strip())
        rows(page, "workflows").last.click()
        rows(page, "timeline").filter(has_text="crm.lookup_user").click()
        expect(page.locator("#items")).to_contain_text("customer@example.com")
        expect(page.get_by_role("button", name="Close")).to_be_in_viewport(ratio=1)
        assert page.evaluate(fits)
        light = page.evaluate(colour)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(colour) != light
        page.go_back()
        demo.terminate()
        assert demo.wait(20) == 0
    expect(page.get_by_role("alert")).to_contain_text("Is it still running?")


def test_the_manuals_page_shows_each_event_once(dynapoll_table, page, serve):
    manual = (ROOT / "docs/browser.md").read_text(encoding="utf-8")
    flask_app, html = re.findall(r"```(?:html|python\n# app\.py)\n(.*?)```", manual, re.DOTALL)
    names = {"__name__": "app"}
    exec(flask_app, names)
    dynapoll.configure(interval=0.05)
    dynapoll_table.put(item(10, "first", "order-1"), item(30, "second", "order-1"))

    def answer(exchange):
        if not exchange.path.startswith("/events/"):
            return exchange.reply(200, html.encode(), {"Content-Type": "text/html"})
        last_id = {key: value for key, value in exchange.headers.items() if key == "Last-Event-ID"}
        with names["app"].test_client().get(exchange.path, headers=last_id) as response:
            # The first connection is cut after its events, and then one comes late.
            body = b"retry: 10\n\n" + b"".join(islice(response.response, None if last_id else 2))
        dynapoll_table.put(item(20, "late", "order-1"), item(40, "workflow_complete", "order-1"))
        return exchange.reply(200, body, {"Content-Type": response.content_type})

    # The sample keeps its EventSource to itself.
    page.add_init_script("""
        window.EventSource = class extends EventSource {
            constructor(url) { window.source = super(url); }
        };
    """)
    page.goto(serve(answer).url)
    expect(page.locator("li")).to_have_text(["first", "second", "late", "workflow_complete"])
    eventually(lambda: page.evaluate("source.readyState === EventSource.CLOSED"))
