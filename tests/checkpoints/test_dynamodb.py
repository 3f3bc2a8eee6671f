"""What only a DynamoDB checkpoint can meet: a bad network, garbage, and bad input."""

import json
import os
import socket
import threading

import pytest

import dynapoll
from dynapoll import CheckpointError, ConfigError, InputError, follow
from tests.checkpoints.contract import LEASE, Fixtures, let_pass
from tests.support.memory import Gate, stamps
from tests.support.servers import eventually

HEAD = {"checkpoint": "mirror", "part": "head"}
# Keys so long that a hundred don't fit in the head item.
LONG = 10**15
TO_CREATE = ["DescribeTable", "CreateTable"]
TO_USE = ["GetItem", "UpdateItem", "Query", "PutItem", "BatchWriteItem"]


def is_save(exchange):
    return b":saves" in exchange.body


def is_renewal(exchange):
    return b"ADD #beat" in exchange.body


def forward(exchange):
    exchange.forward(os.environ["DYNAPOLL_ENDPOINT_URL"])


def fail(exchange):
    exchange.refuse("InternalServerError", 500)


def lose_reply(exchange):
    exchange.fetch(os.environ["DYNAPOLL_ENDPOINT_URL"])
    fail(exchange)


def when(matches, misbehave, times=10**9):
    """A way to answer that is wrong for the first so many requests of a kind."""
    left = iter(range(times, 0, -1))
    return lambda e: misbehave(e) if matches(e) and next(left, 0) else forward(e)


class OnDynalite(Fixtures):
    @pytest.fixture
    def stored(self, dynalite_table):
        return dynapoll.get_dynamodb_resource().Table(f"{dynalite_table.name}-checkpoints")

    @pytest.fixture
    def target(self, stored):
        return f"dynamodb://{stored.name}/mirror"


def contents(stored):
    """All but the lease."""
    items = stored.scan()["Items"]
    return [{k: v for k, v in item.items() if k not in {"beat", "term"}} for item in items]


def head(stored):
    return stored.get_item(Key=HEAD, ConsistentRead=True)["Item"]


class TestFaults(OnDynalite):
    @pytest.fixture
    def own_link(self, sources, serve):
        """A way to DynamoDB for one poller, with its own ``pass_on``."""
        link = type(sources)()
        link.items = sources.items
        link.url = serve(link.answer).url
        return link

    def test_a_former_holder_cannot_save_and_reloads(self, sources, start, own_link, stored):
        sources.put(1, 2)
        gate = Gate()
        former = start(gate.block, endpoint_url=own_link.url)
        gate.wait_until_reached()
        own_link.pass_on = when(is_renewal, fail)
        second = start()
        second.seen.wait_for(count=2, timeout=20)
        gate.open()
        eventually(lambda: "LeaseLost" in [error.code for error in former.seen.errors])
        assert (former.stats.standing_by, stamps(former.seen.events)) == (True, [1])
        sources.put(3)
        second.seen.wait_for(count=3, timeout=20)
        second.stop_polling(20)
        own_link.pass_on = forward
        sources.put(4)
        assert stamps(former.seen.wait_for(count=2, timeout=20)) == [1, 4]

    def test_a_last_save_that_keeps_failing_is_an_error(self, sources, start, read_all):
        sources.pass_on = when(is_save, fail)
        sources.put(1)
        poller = start(lease=600)
        poller.seen.wait_for(timeout=20)
        assert poller.stop_polling(20)
        assert isinstance(error := poller.seen.errors[-1], CheckpointError)
        assert "Can't save" in str(error)
        sources.pass_on = forward
        assert read_all() == [1]

    def test_a_save_that_arrives_after_a_takeover_is_refused(
        self, sources, start, own_link, stored
    ):
        gate = Gate()
        former = start(endpoint_url=own_link.url)
        others = when(is_renewal, fail)
        own_link.pass_on = lambda e: (gate.block(), forward(e)) if is_save(e) else others(e)
        sources.put(1)
        gate.wait_until_reached()
        second = start()
        second.seen.wait_for(timeout=20)
        second.stop_polling(20)
        stored.update_item(
            Key=HEAD, UpdateExpression="SET tail = :t", ExpressionAttributeValues={":t": "theirs"}
        )
        own_link.pass_on = fail
        gate.open()
        eventually(lambda: "LeaseLost" in [error.code for error in former.seen.errors])
        former.stop_polling(20)
        assert head(stored)["tail"] == "theirs"

    @pytest.mark.parametrize("kind", [b"SET #holder", b":saves"], ids=["take", "save"])
    def test_a_request_that_arrives_long_after_its_retry_changes_nothing(
        self, sources, start, stored, kind
    ):
        delayed = []
        sources.pass_on = when(lambda e: kind in e.body, lambda e: (delayed.append(e), fail(e)), 1)
        poller = start()
        for key in (1, 2):
            sources.put(key)
            eventually(lambda key=key: poller.stats.events == key == head(stored).get("saves"))
        if kind == b"SET #holder":
            poller.stop_polling(20)
        _, body, _ = delayed[0].fetch(os.environ["DYNAPOLL_ENDPOINT_URL"])
        assert b"ConditionalCheckFailed" in body

    def test_a_renewal_that_is_answered_late_wakes_the_run(self, sources, start):
        poller, late = start(), threading.Event()

        def answer_late(exchange):
            eventually(lambda: poller.stats.standing_by)
            let_pass(LEASE / 8)
            forward(exchange)
            late.set()

        sources.pass_on = when(is_renewal, answer_late, 2)  # The first is given up.
        assert late.wait(20)
        sources.put(1)
        poller.seen.wait_for(timeout=10)

    def test_a_renewal_that_hangs_is_tried_again_within_the_term(self, sources, start, stack):
        holder, gate = start(lease=3), Gate()
        stack.callback(gate.open)
        sources.pass_on = when(is_renewal, gate.block, 1)
        gate.wait_until_reached()
        second = start()
        let_pass(3.5)
        sources.put(1)
        holder.seen.wait_for(timeout=5)
        assert (holder.seen.errors, second.stats.standing_by) == ([], True)

    @pytest.mark.parametrize("words", [b"ConsistentRead", b"SET #holder", b"REMOVE #holder"])
    def test_a_look_a_take_or_a_release_that_hangs_is_tried_again(
        self, sources, read_all, stored, stack, words
    ):
        read_all()
        sources.put(1)
        test_over, hang_over = threading.Event(), threading.Event()
        stack.callback(test_over.set)
        sources.pass_on = when(
            lambda e: words in e.body, lambda e: (test_over.wait(8), hang_over.set()), 1
        )
        assert (read_all(), hang_over.is_set(), "holder" in head(stored)) == ([1], False, False)

    def test_a_connection_that_hangs_is_given_up_and_reported(self, start, stack):
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        poller = start(endpoint_url=f"https://127.0.0.1:{silent.getsockname()[1]}")
        [error] = poller.seen.wait_for_errors(timeout=4)
        assert error.code == "RequestTimeoutError"

    def test_a_failing_save_pauses_delivery_and_repeats_nothing(self, sources, start, read_all):
        sources.page_size, sources.pass_on = 1, when(is_save, fail)
        sources.put(1, 2, 3)
        poller = start()
        errors = poller.seen.wait_for_errors(3, timeout=20)[:3]
        assert [(error.attempt, error.retry_in) for error in errors] == [
            (n, 0.1) for n in (1, 2, 3)
        ]
        assert stamps(poller.seen.events) == [1]
        sources.pass_on = forward
        poller.finish(20)
        assert (stamps(poller.seen.events), read_all()) == ([1, 2, 3], [])

    def test_the_reply_to_each_first_try_is_lost(self, sources, read_all, stored):
        tried = set()
        sources.page_size = 100

        def is_first_try(exchange):
            is_new = exchange.body not in tried and b":seen" not in exchange.body
            tried.add(exchange.body)
            return is_new

        sources.pass_on = when(is_first_try, lose_reply)
        sources.put(*(keys := range(LONG, LONG + 500)))
        assert (read_all(), read_all()) == (list(keys), [])

    def test_ctrl_c_just_after_a_save_does_not_store_it_twice(
        self, sources, read_all, stored, monkeypatch
    ):
        def interrupt(*args, **kwargs):
            monkeypatch.setattr(garbage_request, real)
            raise KeyboardInterrupt

        sources.put(1)
        read_all()
        stored.put_item(Item=HEAD | {"part": "abc#0", "text": "garbage"})
        sources.put(2)
        garbage_request = "dynapoll.checkpoints.stores.dynamodb.delete_items"
        real = dynapoll.checkpoints.stores.dynamodb.delete_items
        monkeypatch.setattr(garbage_request, interrupt)
        with pytest.raises(KeyboardInterrupt):
            read_all()
        lines = head(stored)["tail"].splitlines()
        assert (len(lines), read_all()) == (len(set(lines)), [])

    def test_many_takeovers_leave_few_series_and_no_garbage(self, sources, read_all, stored):
        sources.put(*range(LONG, LONG + 1000))
        read_all()
        stored.put_item(Item=HEAD | {"part": "abc#0", "text": "from a former holder"})
        for first in range(LONG + 1000, LONG + 1500, 50):
            sources.put(*(keys := range(first, first + 50)))
            assert read_all() == list(keys)
            series = dict(json.loads(head(stored)["series"]))
            assert len(series) <= 8
            assert len(contents(stored)) == 1 + sum(series.values())
        assert read_all() == []

    def test_a_read_that_a_compaction_overtakes_is_not_damage(self, sources, read_all):
        def with_a_newer_head(exchange):
            reply = json.loads(exchange.fetch(os.environ["DYNAPOLL_ENDPOINT_URL"])[1])
            reply["Items"][-1] |= {"series": {"S": '[["abc", 1]]'}, "saves": {"N": "99"}}
            exchange.reply(200, reply)

        sources.put(1)
        read_all()
        sources.pass_on = when(lambda e: e.operation == "Query", with_a_newer_head, 1)
        assert read_all() == []

    def test_a_renewal_from_before_finish_is_no_sign_of_life(self, sources, start, own_link, crash):
        holder, second = start(), start(endpoint_url=own_link.url)
        own_link.pass_on = fail
        second.seen.wait_for_errors()
        let_pass(LEASE / 2)
        crash(holder)
        second.finish(LEASE / 2)
        own_link.pass_on = forward
        assert second.wait(20) is dynapoll.StopReason.FINISHED


class TestBadInput(OnDynalite):
    @pytest.mark.parametrize(
        "bad", ["dynamodb://", "dynamodb://table", "dynamodb://t/name", "dynamodb:/a/b", "s3://a/b"]
    )
    def test_a_malformed_target(self, bad):
        with pytest.raises(InputError, match="dynamodb://TABLE/NAME"):
            follow("wf", checkpoint=bad)
        assert not os.listdir()

    def test_the_followed_table(self):
        with pytest.raises(CheckpointError, match=r"being followed.*Name a new table"):
            follow("wf", checkpoint="dynamodb://workflow-events/mirror")

    def test_a_short_lease(self):
        with pytest.raises(ConfigError, match=r"lease.*1 s or more"):
            follow("wf", lease=0.5)

    @pytest.mark.parametrize(
        "keys", [{}, {"partition_key": "checkpoint", "sort_key": "part"}], ids=["names", "types"]
    )
    def test_a_table_of_another_shape(self, table, keys):
        other = f"{table.name}-other"
        dynapoll.create_table(table_name=other, **keys)
        with pytest.raises(CheckpointError, match=r"don't fit.*a table of their own"):
            next(follow("wf", 10, checkpoint=f"dynamodb://{other}/mirror"))
        assert not dynapoll.get_dynamodb_resource().Table(other).scan()["Items"]

    @pytest.mark.parametrize("action", [*TO_CREATE, *TO_USE])
    def test_a_missing_permission(self, sources, read_all, action):
        sources.page_size = 100
        sources.put(*range(LONG, LONG + 500))
        sources.pass_on = when(
            lambda e: e.operation == action, lambda e: e.refuse("AccessDeniedException")
        )
        with pytest.raises(CheckpointError, match=rf"Grant .* dynamodb:{action}\.") as raised:
            read_all()
        assert str(raised.value).count("dynamodb://") == 1
        sources.pass_on = forward
        read_all()

    @pytest.mark.parametrize(
        ("spoilt", "why"),
        [
            ({"version": 2}, "newer dynapoll"),
            ({"version": "one"}, "damaged"),
            ({"tail": '{"format":"dynapoll-checkpoint","version":99}\n'}, "newer dynapoll"),
            ({"tail": "nonsense"}, "damaged"),
            ({"tail": 7}, "damaged"),
            ({"series": '[["gone", 1]]'}, "damaged"),
            ({"beat": "fast"}, "damaged"),
            ({"holder": ["a list"]}, "damaged"),
        ],
    )
    def test_a_damaged_or_newer_checkpoint(self, sources, read_all, stored, spoilt, why):
        sources.put(1)
        read_all()
        stored.put_item(Item=head(stored) | spoilt)
        before = contents(stored)
        with pytest.raises(CheckpointError, match=f"{why}.*left as it is"):
            read_all()
        assert contents(stored) == before
