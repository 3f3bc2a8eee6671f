"""The manual's recipes for a live page of one's own."""

from playwright.sync_api import expect

from tests.support.servers import ROOT


def from_the_manual(start):
    manual = (ROOT / "docs/browser.md").read_text(encoding="utf-8")
    return manual.partition(start)[2].partition("```")[0]


def message(stamp, kind):
    return f'retry: 10\ndata: {{"timestamp": {stamp}, "event_type": "{kind}"}}\n\n'.encode()


def test_the_sample_page_outlives_a_deploy_and_shows_each_event_once(page, serve):
    first, end = message(1, "first"), b"event: end\ndata: {}\n\n"
    replies = [(200, first), (502, b""), (502, b""), (200, first + message(2, "last") + end)]

    def answer(exchange):
        if exchange.path.startswith("/events/"):
            exchange.reply(*replies.pop(0), {"Content-Type": "text/event-stream"})
        else:
            html = from_the_manual("```html\n").encode()
            exchange.reply(200, html, {"Content-Type": "text/html"})

    # Records the page's waits, and cuts them short.
    page.add_init_script("""
        const later = setTimeout;
        window.waits = [];
        window.setTimeout = (call, wait, ...rest) => (waits.push(wait), later(call, 0, ...rest));
    """)
    page.goto(serve(answer).url)
    expect(page.locator("li")).to_have_text(["first", "last"])
    assert page.evaluate("waits") == [1000, 2000]


def test_the_flask_recipe_tells_proxies_not_to_hold_messages_back(dynapoll_table):
    exec(from_the_manual("# app.py\n"), module := {"__name__": "app"})
    with module["app"].test_client().get("/events/wf") as response:
        assert response.cache_control.no_transform
        assert response.headers["X-Accel-Buffering"] == "no"


def test_the_sample_page_tells_apart_keys_that_javascript_rounds(page, serve):
    events = message(10**18 + 1, "first") + message(10**18 + 2, "last") + b"event: end\ndata: 1\n\n"

    def answer(exchange):
        if exchange.path.startswith("/events/"):
            exchange.reply(200, events, {"Content-Type": "text/event-stream"})
        else:
            exchange.reply(
                200, from_the_manual("```html\n").encode(), {"Content-Type": "text/html"}
            )

    page.goto(serve(answer).url)
    expect(page.locator("li")).to_have_text(["first", "last"], timeout=5000)
