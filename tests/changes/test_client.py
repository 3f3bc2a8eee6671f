import itertools
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from freezegun import freeze_time

from dynapoll import CheckpointError, ConfigError, StopReason
from dynapoll.changes import ChangesPoller, Grant
from dynapoll.testing import EventRecorder
from tests.support.memory import MemoryStore


def ids(changes):
    return [change.task_id for change in changes]


@pytest.fixture
def proxy(feed, serve):
    return serve(lambda exchange: exchange.forward(feed.url))


def started(poller, clock, **options):
    recorder = EventRecorder(poller)
    poller.start_polling(**options)
    clock.advance(0)
    return recorder


def test_the_board_then_each_change_with_its_merged_task(feed, log, make_poller, clock):
    log.record("task.created", "a", {"title": "Ship", "tags": ["x"]})
    recorder = started(poller := make_poller(feed.url), clock)
    done = log.record("task.completed", "a")
    clock.advance(30)
    assert [change.type for change in recorder.events] == ["task.created", "task.completed"]
    assert recorder.events[1] == done
    recorder.events[1].task["tags"].clear()
    poller.tasks["a"]["tags"].clear()
    assert poller.tasks == {"a": {"title": "Ship", "tags": ["x"], "status": "done"}}


def test_quiet_polls_are_304s_that_slow_from_30_s_to_300_s(feed, log, serve, make_poller, clock):
    polls = []

    def note(exchange):
        reply = exchange.fetch(feed.url)
        polls.append((clock.now(), reply[0]))
        exchange.reply(*reply)

    started(make_poller(serve(note).url), clock)
    clock.advance(751)
    log.record("task.created", "a")
    clock.advance(329)
    assert [b[0] - a[0] for a, b in itertools.pairwise(polls)] == [30, 60, 120, 240, 300, 300, 30]
    assert [status for _, status in polls] == [200, 304, 304, 304, 304, 304, 200, 304]


def test_has_more_is_followed_at_once_and_since_loads_the_board_silently(
    feed, log, make_poller, clock
):
    since = log.record("task.created", "old", {"title": "Kept"}).timestamp
    later = [log.record("task.updated", "old", {"bulk": str(n) * 30_000}) for n in range(100)]
    recorder = started(poller := make_poller(feed.url), clock, since=since)
    assert (recorder.events, poller.tasks) == (later, {"old": later[-1].task})


def test_a_since_a_little_ahead_delivers_nothing_before_it_but_keeps_the_board(
    feed, log, make_poller, clock
):
    recorder = started(
        poller := make_poller(feed.url), clock, since=datetime.now(UTC) + timedelta(minutes=2)
    )
    log.record("task.created", "a")
    clock.advance(30)
    assert (recorder.events, poller.tasks) == ([], {"a": {}})


def test_new_grants_reload_the_board_silently(feed, log, grants, make_poller, clock):
    for project in ("red", "blue"):
        log.record("task.created", project, {"project": project})
    recorder = started(poller := make_poller(feed.url, "red"), clock)
    grants["red"] = Grant("red", "blue")
    clock.advance(30)
    assert (ids(recorder.events), list(poller.tasks)) == (["red"], ["blue"])


def test_a_checkpoint_resumes_a_board_half_delivered(feed, log, make_poller):
    for task_id in "abc":
        log.record("task.created", task_id)
    first = make_poller(feed.url)
    first.subscribe(lambda change: first.stop_polling())
    first.start_polling(checkpoint="position")
    first.wait(10)
    log.record("task.deleted", "b")
    recorder = EventRecorder(second := make_poller(feed.url + "/api/changes/"))
    second.start_polling(since="2020-01-01", checkpoint="position")
    assert second.finish(10) is StopReason.FINISHED
    assert (ids(recorder.events), list(second.tasks)) == (["b", "c", "b"], ["a", "c"])
    with pytest.raises(CheckpointError, match="another project filter"):
        make_poller(feed.url, project="red").start_polling(checkpoint="position")


def test_checkpoint_version_1_opens(feed, log, make_poller, clock):
    view, store = feed.get().json()["view"], MemoryStore()
    with freeze_time("2020-01-01"):
        log.record("task.created", "a")
    store.save(
        f'{{"format":"dynapoll-checkpoint","version":1,"of":{{"feed":"{feed.url}/api/changes",'
        '"dialect":"dynapoll","status filter":null,"project filter":null},"state":{"cursor":'
        '"2020-01-01T00:00:00.000000Z","since":null,"tasks":{"a":"{}"},"pending":[{"type":'
        '"task.created","task_id":"a","timestamp":"2020-01-01T00:00:00.000000Z","data":{},'
        f'"task":{{}},"hidden":false}}],"tag":null,"view":"{view}","cache_head":null}}}}'
    )
    log.record("task.created", "b")
    assert ids(started(make_poller(feed.url), clock, checkpoint=store).events) == ["a", "b"]


def test_a_restart_carries_on(feed, log, make_poller, clock):
    log.record("task.created", "a")
    recorder = started(poller := make_poller(feed.url), clock)
    poller.stop_polling()
    log.record("task.created", "b")
    poller.start_polling()
    assert ids(recorder.wait_for(count=2)) == ["a", "b"]


TROUBLE = {
    "html error": lambda exchange, url: exchange.reply(502, b"<h1>\x1b[31mBad gateway"),
    "html success": lambda exchange, url: exchange.reply(200, b"<h1>Sign in", {"ETag": '"x"'}),
    "cut off": lambda exchange, url: exchange.forward(url, cut=True),
    "reset": lambda exchange, url: exchange.reset(),
    "redirect": lambda exchange, url: exchange.reply(
        307, headers={"Location": url + exchange.path}
    ),
    "wrong shape": lambda exchange, url: exchange.reply(200, {"timestamp": "2999", "changes": [1]}),
    "odd Retry-After": lambda exchange, url: exchange.reply(429, headers={"Retry-After": "-inf"}),
    "echoed key": lambda exchange, url: exchange.reply(400, {"message": "no \x1b admin"}),
}


@pytest.mark.parametrize("trouble", TROUBLE)
def test_trouble_is_reported_and_loses_nothing(feed, log, proxy, make_poller, clock, trouble):
    recorder = started(make_poller(proxy.url, stop_on_permanent_error=True), clock)
    log.record("task.created", "a")
    healthy, proxy.answer = proxy.answer, lambda exchange: TROUBLE[trouble](exchange, feed.url)
    clock.advance(30)
    [error] = recorder.errors
    assert (error.retry_in, recorder.events, str(error).isprintable()) == (1, [], True)
    assert "admin" not in str(error)
    proxy.answer = healthy
    clock.advance(1)
    assert ids(recorder.events) == ["a"]


def test_retry_after_is_honoured_up_to_an_hour_even_by_finish(serve, make_poller, clock):
    in_ten_minutes = format_datetime(datetime.now(UTC) + timedelta(minutes=10), usegmt=True)
    waits = iter([in_ten_minutes, "50", "999999"])
    server = serve(lambda exchange: exchange.reply(429, headers={"Retry-After": next(waits)}))
    recorder = started(poller := make_poller(server.url), clock)
    poller.finish(0)
    clock.advance(500)
    assert len(server.requests) == 1
    clock.advance(500)
    assert [error.retry_in for error in recorder.errors] == [pytest.approx(600, abs=60), 50, 3600]


def test_a_401_is_permanent(feed, make_poller, clock):
    started(poller := make_poller(feed.url, "s3cret", stop_on_permanent_error=True), clock)
    assert (poller.wait(0), poller.error.code) == (StopReason.SOURCE_ERROR, "401")
    assert "s3cret" not in f"{poller!r} {poller.error!r}"


def test_unknown_types_are_delivered_and_a_prefix_and_odd_filters_are_kept(
    serve, make_poller, clock
):
    change = {"type": "task.starred", "taskId": "a", "timestamp": "2026-02-07T15:10:00Z"}
    body = {"timestamp": "2026-02-07T15:30:00Z", "changes": [change]}
    server = serve(lambda exchange: exchange.reply(200, body, {"ETag": "\xff\x01"}))
    recorder = started(poller := make_poller(f"{server.url}/kanban/", project="a&b=é"), clock)
    assert ([c.type for c in recorder.events], poller.tasks) == (["task.starred"], {})
    clock.advance(30)
    assert server.requests[0].path == "/kanban/api/changes?project=a%26b%3D%C3%A9"
    assert "If-None-Match" not in server.requests[1].headers


@pytest.mark.parametrize(("views", "requests"), [(["same"], 2), (["one", "other"], 4)])
def test_a_server_that_never_moves_on_does_not_make_it_spin(
    serve, make_poller, clock, views, requests
):
    view = itertools.cycle(views)
    body = {"timestamp": "2026-02-07T15:30:00Z", "changes": [], "hasMore": True}
    server = serve(lambda exchange: exchange.reply(200, body | {"view": next(view)}))
    started(make_poller(server.url), clock)
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    "options",
    [
        {"url": "localhost:3001"},
        {"url": "http://127.0.0.1%:1"},
        {"url": "http://me:s3cret@127.0.0.1:1"},
        {"api_key": "s3cret\nX-Other: 1"},
        {"dialect": "other"},
        {"project": ["a"]},
        {"table_name": "events"},
        {"interval": 0},
    ],
)
def test_bad_arguments_are_refused_without_showing_a_secret(options):
    with pytest.raises(ConfigError) as caught:
        ChangesPoller(**{"url": "http://127.0.0.1:1"} | options)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("resumes_from", ["the checkpoint", "the last run"])
def test_a_change_that_a_failing_receiver_edited_comes_again_as_it_was_sent(
    feed, log, make_poller, clock, resumes_from
):
    def spoil(change):
        change.data["tags"].clear()
        change.task.clear()
        raise ValueError

    log.record("task.created", "a", {"tags": ["x"]})
    poller = make_poller(feed.url)
    with poller.subscribe(spoil, id):
        poller.start_polling(checkpoint="position")
        assert poller.wait(10) is StopReason.RECEIVER_ERROR
    if resumes_from == "the checkpoint":
        [change] = started(make_poller(feed.url), clock, checkpoint="position").events
    else:
        [change] = started(poller, clock).events
    assert change.data == change.task == {"tags": ["x"]}


_ONE_CHANGE = {"type": "task.created", "taskId": "a", "timestamp": "2026-02-07T15:10:00Z"}


@pytest.mark.parametrize("empty", [None, [], "", 0, False])
def test_another_server_may_spell_empty_fields_loosely(serve, make_poller, clock, empty):
    change = _ONE_CHANGE | {"data": empty, "task": empty, "hidden": "no", "extra": 1}
    body = {"timestamp": "2026-02-07", "changes": [change], "hasMore": "no", "view": None, "x": 1}
    server = serve(lambda exchange: exchange.reply(200, body))
    recorder = started(poller := make_poller(server.url), clock)
    [change] = recorder.events
    assert (change.data, change.hidden, poller.tasks) == ({}, False, {"a": {}})


def test_half_of_an_emoji_in_a_reply_is_delivered_and_saved(serve, make_poller, clock):
    data = {"\ud83d": "\ud83d"}
    changes = [_ONE_CHANGE | {"taskId": "\ud83d", "data": data}]
    body = {"timestamp": "2026-02-07", "changes": changes}
    server = serve(lambda exchange: exchange.reply(200, body))
    recorder = started(first := make_poller(server.url), clock, checkpoint="position")
    first.stop_polling()
    assert [change.data for change in recorder.events] == [data]
    started(second := make_poller(server.url), clock, checkpoint="position")
    assert second.tasks == {"\ud83d": data}


@pytest.mark.parametrize(
    "wrong", [{"type": 1}, {"taskId": None}, {"timestamp": "x"}, {"data": [1]}]
)
def test_a_change_with_a_field_of_the_wrong_type_is_a_bad_reply(serve, make_poller, clock, wrong):
    body = {"timestamp": "2026-02-07", "changes": [_ONE_CHANGE | wrong]}
    server = serve(lambda exchange: exchange.reply(200, body))
    recorder = started(make_poller(server.url), clock)
    assert ([error.code for error in recorder.errors], recorder.events) == (["BadReply"], [])
