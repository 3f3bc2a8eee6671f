"""The manual's search index, through a gap and a bad item."""

import re
import sqlite3
from contextlib import closing

from dynapoll.checkpoints import journal
from tests.support.servers import ROOT
from tests.support.stream import DAY

[RECIPE] = [
    block
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/handlers.md").read_text(), re.S)
    if "fts5" in block
]


def test_the_index_ends_exact(simulator, monkeypatch, tmp_path):
    monkeypatch.setenv("DYNAPOLL_INTERVAL", "0.01")

    def put(key, text):
        simulator.put({"workflow_id": "wf", "timestamp": key, "text": text})

    def run(recipe=RECIPE):
        exec(recipe.replace("idle_timeout=2", "idle_timeout=0.3"), names := {})
        names["db"].close()
        with closing(sqlite3.connect("search.db")) as db:
            found = db.execute("SELECT body FROM search WHERE search MATCH 'red' ORDER BY body")
            parked = journal.parse((tmp_path / "search.json").read_text()).state.get("parked", {})
            return [body for (body,) in found], len(parked)

    put(1, "red apple"), put(2, "red pear"), put(3, "red plum")
    assert run() == (["red apple", "red pear", "red plum"], 0)
    put(4, {"not": "text"}), put(1, "green apple"), put(5, "red fig")
    assert run() == (["red fig", "red pear", "red plum"], 1)
    simulator.remove({"workflow_id": "wf", "timestamp": 2}), put(6, "red date")
    simulator.skew += 2 * DAY
    assert "red date" in run()[0]
    fixed = RECIPE.replace('event.data.get("text", "")', 'str(event.data.get("text", ""))')
    assert run(fixed) == (["red date", "red fig", "red plum"], 0)
