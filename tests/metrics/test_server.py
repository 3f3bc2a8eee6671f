"""``serve_metrics`` and ``collector``."""

import os
import socket
import sys

import pytest
from prometheus_client import CollectorRegistry

import dynapoll
from tests.metrics.scraping import get, scrape
from tests.support.memory import Gate
from tests.support.servers import eventually, process


@pytest.fixture
def watch(stack):
    return lambda target: stack.enter_context(dynapoll.serve_metrics(target, 0)).port


def test_it_counts_how_events_end_and_times_every_call(moto_table, stack, watch):
    poller = stack.enter_context(
        dynapoll.TablePoller(interval=0.01, max_backoff=0.01, retries=1, on_failure="park")
    )
    port = watch(poller)
    assert (scrape(port)["running"], get(port, "/healthz")[0]) == (0, 200)
    moto_table.put(1, 2, total=1)
    moto_table.put_items([{"workflow_id": "secret", "timestamp": 3}])
    poller.subscribe(lambda event: event.data["total"], on_error=lambda error: None)
    poller.start_polling(since="oldest", checkpoint="place")
    eventually(lambda: poller.stats.parked and poller.stats.errors == 2)
    expected = {
        "running": 1,
        "standing_by": 0,
        "events_total:handled": 2,
        "events_total:parked": 1,
        "events_total:skipped": 0,
        "retries_total": 1,
        "errors_total": 2,
        "parked_events": 1,
        "unfinished_events": 0,
        "handler_duration_seconds_count": 4,
    }
    found = scrape(port)
    assert {name: found[name] for name in expected} == expected
    assert "behind_seconds" in found
    assert "secret" not in get(port, "/metrics")[1]


def test_a_standby_is_healthy_and_claims_no_progress(moto_table, stack, watch):
    holder, standby = (stack.enter_context(dynapoll.TablePoller()) for _ in range(2))
    for poller in (holder, standby):
        poller.subscribe(print)
        poller.start_polling(checkpoint=f"dynamodb://checkpoints/{moto_table.name}")
    port = watch(standby)
    eventually(lambda: standby.stats.standing_by)
    found = scrape(port)
    assert (found["standing_by"], get(port, "/healthz")[0]) == (1, 200)
    assert not {"behind_seconds", "parked_events"} & found.keys()


def test_only_a_stuck_handler_or_an_ended_run_is_unhealthy(memory, make_service, watch):
    service, gate = make_service(interval=0.01, max_backoff=0.01, stuck_after=0.05), Gate()
    port = watch(service)
    memory.refuse = lambda query, items: "ProvisionedThroughputExceededException"
    service.subscribe(gate.block, on_error=lambda error: None)
    service.start_polling("wf")
    eventually(lambda: service.stats.errors)
    assert get(port, "/healthz") == (200, "OK\n")
    memory.refuse = lambda query, items: None
    memory.put(1)
    eventually(lambda: get(port, "/healthz")[0] == 503)
    assert "A handler has been running" in get(port, "/healthz")[1]
    assert scrape(port)["handling_seconds"] > 0.05
    gate.open()
    eventually(lambda: get(port, "/healthz")[0] == 200)
    service.stop_polling()
    assert get(port, "/healthz") == (503, "The run has ended: stopped.\n")
    assert scrape(port)["running"] == 0
    service.start_polling("wf")
    assert get(port, "/healthz")[0] == 200


def test_a_stuck_on_error_is_unhealthy_but_is_not_timed_as_a_handler(memory, make_service, watch):
    service, gate = make_service(interval=0.01, stuck_after=0.05, on_failure="skip"), Gate()
    port = watch(service)
    memory.put(1)
    service.subscribe(lambda event: 1 / 0, on_error=gate.block)
    service.start_polling("wf")
    gate.wait_until_reached()
    try:
        eventually(lambda: get(port, "/healthz")[0] == 503)
    finally:
        gate.open()
    eventually(lambda: get(port, "/healthz")[0] == 200)
    assert scrape(port)["handler_duration_seconds_count"] == 1


def test_a_call_is_counted_in_its_bucket_and_all_above(memory, watch, monkeypatch):
    now = [0]
    for module in ("run.calls", "sinks.iteration"):
        monkeypatch.setattr(f"dynapoll.{module}.real_monotonic", lambda: now[0])
    memory.put(1, 2, 3, 4)
    with dynapoll.follow("wf") as loop:
        port = watch(loop)
        for seconds in (0, 1, 2, 301):
            now[0] += seconds
            next(loop)
        found = scrape(port)
    names = ["bucket:0.5", "bucket:1.0", "bucket:2.5", "bucket:300.0", "bucket:+Inf", "sum"]
    assert [found[f"handler_duration_seconds_{name}"] for name in names] == [0, 1, 2, 2, 3, 304]


def test_the_multiprocess_mode_of_a_web_server_does_not_affect_it():
    program = "import dynapoll; dynapoll.serve_metrics(dynapoll.TablePoller(), 0).close()"
    os.mkdir("shared")
    with process(
        ["env", "PROMETHEUS_MULTIPROC_DIR=shared", sys.executable, "-c", program]
    ) as child:
        _, err = child.communicate(timeout=30)
    assert (child.returncode, os.listdir("shared")) == (0, []), err


def test_a_loop_is_timed_and_still_closes_when_it_is_dropped(memory, watch):
    memory.put(1, 2, 3)
    loop = dynapoll.follow("wf")
    port = watch(loop)
    next(loop), next(loop)
    found = scrape(port)
    assert (found["events_total:handled"], found["handler_duration_seconds_count"]) == (1, 1)
    assert get(port, "/healthz")[0] == 200
    del loop
    assert get(port, "/healthz")[0] == 503


def test_a_collector_goes_on_timing_after_a_server_closes(memory, service):
    registry = CollectorRegistry()
    registry.register(dynapoll.collector(service))
    dynapoll.serve_metrics(service, 0).close()
    memory.put(1, 2)
    service.subscribe(lambda event: None)
    service.start_polling("wf")
    service.finish(10)
    assert registry.get_sample_value("dynapoll_handler_duration_seconds_count") == 2


def test_silent_clients_hold_up_neither_a_probe_nor_close(service, stack, capfd):
    server = stack.enter_context(dynapoll.serve_metrics(service, "127.0.0.1:0"))
    address = "127.0.0.1", server.port
    clients = [stack.enter_context(socket.create_connection(address, 5)) for _ in range(40)]
    assert get(server.port, "/healthz")[0] == 200
    assert clients[0].recv(1) == b""
    server.close()
    assert clients[-1].recv(1) == b""
    dynapoll.serve_metrics(service, server.port).close()
    assert capfd.readouterr().err == ""


def test_it_answers_head_and_openmetrics_and_no_other_path(service, watch):
    port = watch(service)
    assert get(port, "/healthz?probe=1", method="HEAD") == (200, "")
    accept = "application/openmetrics-text; version=1.0.0"
    assert get(port, "/metrics", Accept=accept)[1].endswith("# EOF\n")
    assert get(port, "/health")[0] == 404


def test_a_taken_port_is_an_error_and_a_bare_port_is_loopback(service, watch):
    port = watch(service)
    with pytest.raises(dynapoll.ConfigError, match=rf"metrics on 127\.0\.0\.1:{port}: .*in use"):
        dynapoll.serve_metrics(service, str(port))


def test_an_ipv6_host_goes_in_brackets(service):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with dynapoll.serve_metrics(service, "[::1]:0") as server:
        assert get(server.port, "/healthz", host="::1")[0] == 200


@pytest.mark.parametrize("address", ["", "::1:0", "127.0.0.1", "65536", -1, True, None, "0\n"])
def test_a_bad_address_is_refused(service, address):
    with pytest.raises(dynapoll.ConfigError, match="must be a port or HOST:PORT"):
        dynapoll.serve_metrics(service, address)


def test_only_a_poller_or_a_loop_has_metrics():
    with pytest.raises(dynapoll.InputError, match="a poller, a loop"):
        dynapoll.collector("orders")


def test_without_the_extra_it_says_what_to_install(service, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    for use in (dynapoll.collector, lambda poller: dynapoll.serve_metrics(poller, 0)):
        with pytest.raises(dynapoll.DynapollError, match=r"dynapoll\[metrics\]"):
            use(service)


FORKING = """
import os, dynapoll
poller = dynapoll.TablePoller()
server = dynapoll.serve_metrics(poller, 0)
(has_forked, say_forked), (is_done, say_done) = os.pipe(), os.pipe()
if os.fork() == 0:
    os.close(say_done), os.close(say_forked)
    os.read(is_done, 1)
    server.close()
    os._exit(0)
os.close(say_forked)
os.read(has_forked, 1)
server.close()
dynapoll.serve_metrics(poller, server.port).close()
os.close(say_done)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_keep_the_port():
    with process([sys.executable, "-c", FORKING]) as child:
        _, err = child.communicate(timeout=30)
    assert child.returncode == 0, err
