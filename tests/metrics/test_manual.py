"""The page on production, checked against a real scrape and with Prometheus's own tool."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import dynapoll
from tests.conftest import need
from tests.metrics.scraping import get
from tests.support.servers import ROOT

PAGE = (ROOT / "docs/production.md").read_text(encoding="utf-8")


@pytest.fixture
def promtool():
    program = shutil.which("promtool", path=ROOT / ".ci/promtool/usr/bin")
    need(program := program or shutil.which("promtool"), "promtool: .ci/run fetches it")

    def run(*arguments, text=""):
        result = subprocess.run(
            [program, *arguments], input=text, capture_output=True, text=True, timeout=60
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return run


@pytest.fixture
def scraped(moto_table):
    """Taken during a backfill, when every metric has a sample."""
    moto_table.put(1)
    with (
        dynapoll.follow_table(backfill=True, interval=0.01) as loop,
        dynapoll.serve_metrics(loop, 0) as server,
    ):
        next(loop)
        return get(server.port, "/metrics")[1]


def test_the_page_lists_every_metric_and_names_no_other(scraped):
    served = set(re.findall(r"^# TYPE (\w+) (\w+)", scraped, re.MULTILINE))
    assert set(re.findall(r"^\| `(dynapoll_\w+)` \| (\w+) \|", PAGE, re.MULTILINE)) == served
    samples = set(re.findall(r"^\w+", scraped, re.MULTILINE))
    assert set(re.findall(r"dynapoll_\w+", PAGE)) - samples == {"dynapoll_handler_duration_seconds"}


def test_a_scrape_follows_the_conventions(promtool, scraped):
    promtool("check", "metrics", text=scraped)


def every_15_s(value_at):
    """Half an hour of scrapes. ``None`` is a failed one, which ends the series until the next."""
    values = [value_at(second) for second in range(0, 1801, 15)]
    return " ".join("stale" if value is None else str(value) for value in values)


def holder(behind=lambda second: 11, **more):
    return {"standing_by": lambda second: 0, "behind_seconds": behind} | more


STANDBY = {"standing_by": lambda second: 1}


def taking_turns(turn, **metrics):
    """Two copies that are restarted in turn. Each is away for 30 s, and nobody holds for 45 s."""

    def copy(number):
        def holds(second):
            return second // turn % 2 == number and second % turn >= 45

        def standing_by(second):
            is_away = second // turn % 2 != number and second % turn < 30
            return None if is_away else int(not holds(second))

        return {"standing_by": standing_by} | {
            name: lambda second, value=value: value(second) if holds(second) else None
            for name, value in metrics.items()
        }

    return [copy(0), copy(1)]


def until(end, metrics):
    return {
        name: lambda second, value=value: value(second) if second < end else None
        for name, value in metrics.items()
    }


def backfilling(behind):
    return holder(lambda second: behind + second, backfilled_items=lambda second: second)


INCIDENTS = {
    "all is well": (None, [holder(parked_events=lambda second: 0), STANDBY]),
    "deploys": (None, taking_turns(420, behind_seconds=lambda second: 11)),
    "a backfill": (None, [backfilling(400), STANDBY]),
    "a backfill of over 12 hours": ("Behind", [backfilling(50_000), STANDBY]),
    "a slow handler": ("Behind", [holder(lambda second: second), STANDBY]),
    # The probe kills each holder after stuck_after and three failures.
    "a hung handler and restarts": ("Behind", taking_turns(330, behind_seconds=lambda s: s)),
    "a parked event and restarts": (
        "EventsParked",
        taking_turns(300, behind_seconds=lambda second: 11, parked_events=lambda second: 1),
    ),
    "the standby dies": ("NoStandby", [holder(), until(300, STANDBY)]),
    "both die": ("NobodyDelivering", [until(300, holder()), until(300, STANDBY)]),
    "both stand by": ("NobodyDelivering", [STANDBY, STANDBY]),
}


def test_each_incident_fires_its_own_alert_and_no_other(promtool):
    def case(incident, alert, copies):
        series = [
            {"series": f'dynapoll_{name}{{job="receipts",instance="{number}"}}', "values": values}
            for number, copy in enumerate(copies)
            for name, values in zip(copy, map(every_15_s, copy.values()), strict=True)
        ]
        firing = [{"labels": f'{{alertname="Dynapoll{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        # It must go on firing, at every minute of the second half.
        checks = [
            {"expr": query, "eval_time": f"{minute}m", "exp_samples": firing}
            for minute in range(15, 31)
        ]
        return {
            "name": incident,
            "interval": "15s",
            "input_series": series,
            "promql_expr_test": checks,
        }

    tests = [case(incident, *story) for incident, story in INCIDENTS.items()]
    rules = shutil.copy(ROOT / "docs/alerts.yml", "alerts.yml")
    plan = {"rule_files": [rules], "evaluation_interval": "15s", "tests": tests}
    Path("cases.yml").write_text(json.dumps(plan))
    promtool("test", "rules", "cases.yml")
