"""The viewer's page doesn't move or get in the way, at any width.

Each test tries every width with one page and one server.
"""

import pytest
from playwright.sync_api import expect

from tests.web.pages import START, call, item, rows
from tests.web.test_place import calls, scroll

WIDTHS = 380, 720, 1280
DAY = 86_400_000


def at_each_width(page, url):
    """Opens ``url(width)`` at each width in turn, with no place remembered."""
    for width in WIDTHS:
        if page.url != "about:blank":
            page.goto(f"{page.url.partition('#')[0]}icon.svg")
            page.evaluate("sessionStorage.clear()")
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(url(width))
        yield width


def in_sight(page, name):
    """The titles of the rows that are wholly in sight, with their places on the screen."""
    return page.locator(f"#{name}").evaluate(
        """async (list) => {
            for (const _ of "12") await new Promise(requestAnimationFrame);
            const { top, bottom } = list.getBoundingClientRect();
            return [...list.querySelectorAll(".row")]
                .map((row) => [row.title, row.getBoundingClientRect()])
                .filter(([, box]) => box.top > top - 1 && box.bottom < bottom + 1)
                .map(([title, box]) => [title, Math.round(box.top)]);
        }"""
    )


@pytest.mark.parametrize(("name", "has_calls"), [("events", 1), ("timeline", 1), ("events", 0)])
def test_opening_and_closing_an_item_leaves_the_list_where_it_was(
    dynalite_table, make_viewer, page, name, has_calls
):
    dynalite_table.put_items(calls(range(90)) if has_calls else (item(n, "a") for n in range(90)))
    viewer, detail = make_viewer(), page.locator("#detail")
    for _ in at_each_width(page, lambda _: viewer.url("wf")):
        expect(page.locator("#event-count")).to_have_text("90")
        scroll(page, name, 28 * 30)
        page.locator(f"#{name}").focus()
        before = in_sight(page, name)
        for _ in before:
            page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(detail).to_be_visible()
        assert before[-1][0] in dict(in_sight(page, name))
        assert not has_calls or in_sight(page, name) == before
        page.keyboard.press("Escape")
        expect(detail).to_be_hidden()
        assert in_sight(page, name) == before


def test_a_reload_keeps_the_list_that_the_item_was_chosen_in(dynalite_table, make_viewer, page):
    dynalite_table.put_items(calls(range(90)))
    viewer = make_viewer()
    for _ in at_each_width(page, lambda _: viewer.url("wf")):
        page.get_by_title("step87").click()
        before = in_sight(page, "timeline")
        page.reload()
        expect(page.locator("#event-count")).to_have_text("90")
        expect(page.locator("#detail-title")).to_have_text("step87")
        assert in_sight(page, "timeline") == before
        expect(page.locator("#timeline")).to_be_focused()


@pytest.mark.parametrize("count", [3, 60])
def test_the_first_call_neither_moves_nor_covers_a_row(dynalite_table, make_viewer, page, count):
    dynalite_table.put_items(item(n, "note", f"{width}") for n in range(count) for width in WIDTHS)
    viewer, offer = make_viewer(), page.get_by_role("button", name="Show the timeline")
    for width in at_each_width(page, lambda width: viewer.url(f"{width}")):
        expect(page.locator("#event-count")).to_have_text(f"{count}")
        expect(page.get_by_role("status")).to_have_text("live")
        scroll(page, "events", 28 * 10)
        before = in_sight(page, "events")
        dynalite_table.put_items([call(99, "get", "started", workflow_id=f"{width}")])
        expect(page.locator("#event-count")).to_have_text(f"{count + 1}")
        assert in_sight(page, "events")[:count] == before
        if count == 60:
            offer.click()
            assert in_sight(page, "events")[0] == before[0]
        expect(page.get_by_title("get")).to_be_in_viewport()
        expect(offer).to_be_hidden()


def test_the_follow_button_stays_throughout_a_retry(dynalite_table, make_viewer, page):
    viewer, button = make_viewer(), page.get_by_role("button", name="Follow the newest")
    for width in at_each_width(page, lambda width: viewer.url(f"{width}")):
        ours = {"workflow_id": f"{width}"}
        dynalite_table.put_items([item(0, "note") | ours, item(1, "workflow_error") | ours])
        expect(rows(page)).to_have_count(2)
        page.keyboard.press("Home")
        for count, status in (3, "started"), (4, "completed"):
            dynalite_table.put_items([call(count, "get", status) | ours])
            expect(rows(page)).to_have_count(count)
            assert button.is_visible()
        dynalite_table.put_items([item(9, "workflow_complete") | ours])
        expect(button).to_be_hidden()


def test_enter_opens_only_a_row_that_is_in_sight(dynalite_table, make_viewer, page):
    dynalite_table.put_items(item(n, "note", f"job-{n}") for n in range(60))
    viewer, press = make_viewer(), page.keyboard.press
    for _ in at_each_width(page, lambda _: viewer.url()):
        expect(page.locator("#workflow-count")).to_have_text("60")
        # First the old choice is still in sight, but the filter has ended it.
        press("ArrowDown"), press("ArrowDown")
        page.keyboard.type("/job\n\n")
        expect(page.locator("#workflow-id")).to_have_text("job-59")
        page.go_back()
        expect(page.locator("#workflows")).to_be_focused()
        press("End")
        scroll(page, "workflows", 0)
        press("Enter")
        expect(page.locator("#workflow-view").get_by_title("job-59")).to_be_visible()


@pytest.mark.parametrize("locale", ["en-GB", "en-US"])
def test_the_filter_finds_what_plainly_matches(dynalite_table, make_viewer, browser, locale):
    error = "Retry 3 may fail (a+b). " + "x" * 500 + " needle"
    dynalite_table.put_items(
        [
            item(-3 * DAY, "note", "live-1"),
            item(-4 * DAY, "workflow_error", "old", error_message=error),
            item(-30 * DAY, "note", "second"),
        ]
    )
    found_by = {
        "live-1": ["live-1 Dec 29", "live-1 29 dec", "Dec 29 live-1", "1 Dec 29", "Dec 29, 2025"],
        "old": ["28 Dec", "Dec 28", "needle", "3 may", "retry 3 dec", "(a+b). 28 Dec 2025"],
        "second": ["2 Dec", "Dec 2", "02 Dec", "dec 2 ago"],
        None: ["8 Dec", "Dec 20", "live-1 Dec 28"],
    }
    viewer = make_viewer()
    with browser.new_context(timezone_id="UTC", locale=locale) as context:
        page = context.new_page()
        page.goto(viewer.url())
        expect(page.locator("#workflow-count")).to_have_text("3")
        for name, filters in found_by.items():
            for words in filters:
                page.get_by_label("Filter workflows").fill(words)
                found = rows(page, "workflows").locator(".name").all_text_contents()
                assert found == ([name] if name else []), words


def shows_both_ends(text):
    """Whether the first letter and the last three are drawn, and not cut off or covered."""
    expect(text).to_be_visible()
    return text.evaluate(
        """(text) => {
            const walker = document.createTreeWalker(text, NodeFilter.SHOW_TEXT), letters = [];
            while (walker.nextNode())
                for (let at = 0; at < walker.currentNode.length; at++)
                    letters.push([walker.currentNode, at]);
            return [letters[0], ...letters.slice(-3)].every(([node, at]) => {
                const range = new Range();
                range.setStart(node, at), range.setEnd(node, at + 1);
                const letter = range.getBoundingClientRect();
                return [text, node.parentNode].map((part) => part.getBoundingClientRect()).every(
                    (box) => letter.left >= box.left - 1 && letter.right <= box.right + 1
                        && letter.bottom <= box.bottom + 1);
            });
        }"""
    )


def test_a_long_id_loses_its_middle(dynalite_table, make_viewer, page):
    name = "order-" + "fulfilment-" * 30 + "0042"
    dynalite_table.put_items([call(0, name, "completed", workflow_id=name)])
    viewer = make_viewer()
    for width in at_each_width(page, lambda _: viewer.url()):
        assert shows_both_ends(rows(page, "workflows").locator(".name"))
        rows(page, "workflows").click()
        assert shows_both_ends(page.locator("#workflow-id"))
        assert shows_both_ends(rows(page, "timeline").locator(".name"))
        page.get_by_title(f"{START}").click()
        assert shows_both_ends(page.locator("#detail-title"))
        assert page.evaluate("document.documentElement.scrollWidth") == width
