"""The viewer in headless Chromium: delay, a long workflow, and a long list."""

import contextlib
import statistics
import time

import dynapoll
from tests.benchmarks import backlog, live, readers
from tests.benchmarks.measure import apart, report, sample_item, spread
from tests.support.browser import launch
from tests.support.servers import DYNAPOLL, process

# A row that is there as one frame begins was painted by the one before.
NOTE_DELAYS = """() => {
    window.delays = new Map();
    const look = () => {
        for (const { title } of document.querySelectorAll("#events .row"))
            if (!delays.has(title)) delays.set(title, Date.now() - title / 1000);
        requestAnimationFrame(look);
    };
    look();
}"""
# Playwright's own waits look only twice a second, which would be counted as the page's time.
COUNT_IS_PAINTED = """async (wanted) => {
    const count = document.getElementById("event-count"), deadline = Date.now() + 60_000;
    while (count.textContent !== wanted) {
        if (Date.now() > deadline) throw new Error(`The count stayed at ${count.textContent}.`);
        await new Promise((resolve) => setTimeout(resolve, 10));
    }
    for (const _ of "12") await new Promise(requestAnimationFrame);
}"""
FRAME_TIMES = """async ([id, typed]) => {
    const target = document.getElementById(id), times = [];
    await new Promise(requestAnimationFrame);
    for (let frame = 0, before = performance.now(); frame < 120; frame++) {
        if (typed) {
            target.value = typed.slice(0, frame % (typed.length + 1));
            target.dispatchEvent(new Event("input"));
        } else target.scrollTop -= 120;
        await new Promise(requestAnimationFrame);
        times.push(performance.now() - before);
        before = performance.now();
    }
    return times;
}"""


def frames(page, label, target, typed=""):
    times = page.evaluate(FRAME_TIMES, [target, typed])
    report(label, f"{spread(times, 0)} ms a frame")


def delay(page, url):
    page.goto(f"{url}#workflow=live")
    page.get_by_text("waiting").wait_for()
    page.evaluate(NOTE_DELAYS)
    written = apart(live.write, ["live"], 10, 30, [0])
    page.wait_for_timeout(2000)
    found = page.evaluate("[...delays.values()]")
    p99 = statistics.quantiles(found, n=100)[-1]
    report("write to screen", f"{spread(found, 0)} ms, p99 {p99:.0f}; {written - len(found)} lost")


def long_workflow(page, url, rounds):
    backlog.fill(20_000)
    opening, beyond = [], []
    for _ in range(rounds):
        page.goto("about:blank")
        start = time.monotonic()
        assert sum(1 for _ in dynapoll.follow("20000")) == 20_000
        read = time.monotonic()
        page.goto(f"{url}#workflow=20000")
        page.evaluate(COUNT_IS_PAINTED, "20,000")
        opening.append(time.monotonic() - read)
        beyond.append(opening[-1] - (read - start))
    report("20,000 events open in", f"{spread(opening)} s; {spread(beyond)} beyond their reading")
    frames(page, "scrolling its events", "events")
    frames(page, "scrolling its timeline", "timeline")
    frames(page, "typing in its filter", "event-filter", "north")


def long_list(page, url):
    with readers.boto3_table().batch_writer() as batch:
        for number in range(998):
            batch.put_item(sample_item(f"order-{number}", backlog.FIRST + number))
    start = time.monotonic()
    page.goto(url)
    page.locator("#workflows .row").first.wait_for()
    first = time.monotonic() - start
    page.locator("#workflow-count", has_text="1,000").wait_for(timeout=120_000)
    report(
        "1,000 workflows", f"the first in {first:.1f} s, all in {time.monotonic() - start:.1f} s"
    )
    frames(page, "typing in their filter", "workflow-filter", "order-12")


@contextlib.contextmanager
def page_and_url():
    from playwright.sync_api import sync_playwright

    command = [*DYNAPOLL, "ui"]
    with process(command) as ui, sync_playwright() as playwright, launch(playwright) as browser:
        yield browser.new_page(locale="en-GB"), ui.stdout.readline().strip()


def long_workflow_alone(options):
    with page_and_url() as (page, url):
        long_workflow(page, url, options.rounds)


def measure(options):
    with page_and_url() as (page, url):
        delay(page, url)
        long_workflow(page, url, options.rounds)
        long_list(page, url)
