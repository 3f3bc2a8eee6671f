"""The viewer's page keeps still, and keeps the reader's place."""

import pytest
from playwright.sync_api import expect

from tests.web.pages import START, call, copy_buttons, item, rows


def scroll(page, name, to):
    """Returns once the page has drawn the new place."""
    page.locator(f"#{name}").evaluate(
        """async (list, to) => {
            list.scrollTop = to < 0 ? list.scrollTop + to : to;
            for (const _ of "12") await new Promise(requestAnimationFrame);
        }""",
        to,
    )


def top_of(row):
    expect(row).to_be_in_viewport(ratio=0.9)
    return row.bounding_box()["y"]


def calls(numbers):
    """Three agents take turns."""
    return [call(1000 + n, f"step{n}", "completed", agent_name="abc"[n % 3]) for n in numbers]


def test_a_row_stays_put_as_calls_arrive_and_in_an_outage(
    dynalite_table, network, make_viewer, page
):
    dynalite_table.put_items(item(n, "note") for n in range(100))
    page.goto(make_viewer().url("wf"))
    expect(page.locator("#event-count")).to_have_text("100")
    scroll(page, "events", 28 * 20)
    row = page.get_by_title(f"{START + 25}")
    place = top_of(row)
    dynalite_table.put_items(calls([0]))
    page.get_by_role("button", name="Show the timeline").click()
    for count in 1, 20:
        dynalite_table.put_items(calls(range(count)))
        expect(page.get_by_title(f"step{count - 1}")).to_be_in_viewport()
        assert top_of(row) == pytest.approx(place, abs=1)
    network.is_down = lambda exchange: True
    expect(page.get_by_role("alert")).to_be_visible()
    assert top_of(row) == pytest.approx(place, abs=1)


def test_the_timeline_moves_a_row_at_a_time_as_agents_take_turns(dynalite_table, make_viewer, page):
    dynalite_table.put_items(calls(range(90)))
    page.goto(make_viewer().url("wf"))
    bottom = top_of(page.get_by_title("step89"))
    for n in 90, 91, 92:
        dynalite_table.put_items(calls([n]))
        assert top_of(page.get_by_title(f"step{n}")) == bottom
        assert top_of(page.get_by_title(f"step{n - 1}")) == bottom - 28

    scroll(page, "timeline", -10)
    place = top_of(page.get_by_title("step91"))
    dynalite_table.put_items(calls([93, 94]))
    expect(page.locator("#event-count")).to_have_text("95")
    assert top_of(page.get_by_title("step91")) == place
    page.get_by_role("button", name="Follow the newest").click()
    assert top_of(page.get_by_title("step94")) == bottom


def test_the_end_of_an_open_call_keeps_the_selection_and_focus(dynalite_table, make_viewer, page):
    dynalite_table.put_items([call(0, "get", "started", input="apples")])
    page.goto(make_viewer().url("wf"))
    rows(page).click()
    page.locator("#items button").first.focus()
    page.locator("#items").get_by_text("apples").evaluate(
        "text => getSelection().selectAllChildren(text)"
    )
    dynalite_table.put_items([call(5, "get", "failed", error_message="None left")])
    expect(page.locator("#detail .problem")).to_have_text("None left")
    assert page.evaluate("getSelection().toString()") == "apples"
    expect(copy_buttons(page).first).to_be_focused()


def test_a_reload_and_back_and_forward_keep_every_place(dynalite_table, make_viewer, page):
    others = [item(n, "workflow_complete", f"wf{n:02}") for n in range(80)]
    dynalite_table.put_items([*others, item(40, "note"), *calls(range(90))])
    page.goto(make_viewer().url())
    expect(page.locator("#workflow-count")).to_have_text("81")
    page.get_by_label("Filter workflows").fill("wf")
    scroll(page, "workflows", 28 * 30 + 9)
    listed = page.locator("#workflows").get_by_title("wf", exact=True)
    in_list = top_of(listed)
    page.reload()
    assert top_of(listed) == in_list

    listed.click()
    expect(page.locator("#event-count")).to_have_text("91")
    scroll(page, "events", 28 * 20 + 9), scroll(page, "timeline", 28 * 50 + 9)
    marks = page.get_by_title(f"{START + 1022}"), page.get_by_title("step53")
    places = list(map(top_of, marks))
    page.reload()
    assert list(map(top_of, marks)) == places
    page.go_back()
    assert top_of(listed) == in_list
    page.go_forward()
    assert list(map(top_of, marks)) == places


def test_the_workflows_link_keeps_the_filters_after_a_reload(dynalite_table, make_viewer, page):
    dynalite_table.put_items([item(0, "workflow_error")])
    page.goto(make_viewer().url())
    page.get_by_label("Filter workflows").fill("wf")
    page.get_by_label("State").select_option("Failed")
    rows(page, "workflows").click()
    page.reload()
    page.get_by_role("link", name="Workflows").click()
    expect(page.get_by_label("Filter workflows")).to_have_value("wf")
    expect(page.get_by_label("State")).to_have_value("failed")


def test_a_filter_lands_on_the_newest_matches(dynalite_table, make_viewer, page):
    names = [f"{'pear' if n % 2 else 'plum'}{n}" for n in range(100)]
    dynalite_table.put_items(item(n, "note", name) for n, name in enumerate(names))
    dynalite_table.put_items(item(n - 500, name) for n, name in enumerate(names))
    page.goto(make_viewer().url())
    expect(page.locator("#workflow-count")).to_have_text("101")
    scroll(page, "workflows", 28 * 70)
    page.get_by_label("Filter workflows").fill("plum")
    expect(page.get_by_title("plum98")).to_be_in_viewport()

    page.evaluate("location.hash = 'workflow=wf'")
    expect(page.locator("#event-count")).to_have_text("100")
    scroll(page, "events", 28)
    page.get_by_label("Filter events").fill("plum")
    expect(rows(page).filter(has_text="plum98")).to_be_in_viewport()
