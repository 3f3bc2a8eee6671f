import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from freezegun import freeze_time

from dynapoll import ConfigError
from dynapoll.changes import Grant, create_app
from dynapoll.changes.wsgi.keys import KeysFile, add_key, remove_key

FILE = Path("keys.json")
ENTRY = {
    "name": "a",
    "sha256": hashlib.sha256(b"old").hexdigest(),
    "projects": ["red"],
    "write": True,
}


def document(*entries, version=1):
    return json.dumps({"format": "dynapoll-keys", "version": version, "keys": entries})


def test_keys_come_and_go_without_a_restart_and_only_hashes_are_kept(host, log):
    first = add_key(FILE, Grant("first"))
    feed = host(create_app(log, FILE))
    second = add_key(FILE, Grant("second"))
    assert [feed.get(key=key).status for key in (first, second)] == [200, 200]
    remove_key(FILE, "first")
    assert [feed.get(key=key).status for key in (first, second)] == [401, 200]
    assert second not in FILE.read_text()
    assert FILE.stat().st_mode & 0o077 == 0


def test_keys_added_at_the_same_time_are_all_kept():
    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(lambda name: add_key(FILE, Grant(name)), "abcdefgh"))
    assert [KeysFile(FILE)(key).name for key in keys] == list("abcdefgh")


def test_version_1_opens_even_as_windows_saves_it():
    FILE.write_text(document(ENTRY), encoding="utf-8-sig")
    assert KeysFile(FILE)("old") == Grant("a", ["red"], write=True)


@pytest.mark.parametrize(
    "text",
    [
        "",
        document(ENTRY, version=2),
        document(ENTRY | {"write": "false"}),
        document(ENTRY | {"sha256": "the key itself"}),
        document({name.removesuffix("s"): value for name, value in ENTRY.items()}),
        document(ENTRY | {"disabled": True}),
        document(ENTRY | {"projects": {"red": False}}),
        document(ENTRY, ENTRY | {"projects": None}),
    ],
    ids=range(8),
)
def test_a_file_that_turns_bad_lets_nobody_in_and_is_reported_once(host, log, caplog, text):
    key = add_key(FILE, Grant("known"))
    feed = host(create_app(log, FILE))
    FILE.write_text(text)
    assert [feed.get(key=tried).status for tried in ("old", key)] == [503, 503]
    [record] = caplog.records
    assert "keys.json" in record.getMessage()
    with pytest.raises(ConfigError, match=r"keys\.json"):
        add_key(FILE, Grant("new"))
    assert FILE.read_text() == text


def test_a_revocation_holds_though_the_first_read_of_it_failed(monkeypatch):
    key = add_key(FILE, Grant("doomed"))
    lookup = KeysFile(FILE)
    remove_key(FILE, "doomed")
    with freeze_time("2100-01-01"):  # So that the file counts as settled.
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", lambda path: Path("absent").read_text())
            with pytest.raises(ConfigError):
                lookup(key)
        assert lookup(key) is None


def test_no_key_works_while_the_file_is_gone_and_each_outage_is_reported(host, log, caplog):
    key = add_key(FILE, Grant("known", write=True))
    feed = host(create_app(log, FILE))
    for outages in (1, 2):
        FILE.rename("elsewhere")
        assert (feed.get(key=key).status, feed.post("task.created", "a", key).status) == (503, 503)
        Path("elsewhere").rename(FILE)
        assert (feed.get(key=key).status, len(caplog.records)) == (200, outages)


@pytest.mark.parametrize(
    "text", [document(ENTRY | {"disabled": True}), document(ENTRY)[:-1] + ', "disabled": ["a"]}']
)
def test_an_unknown_field_is_refused_by_name(log, text):
    FILE.write_text(text)
    with pytest.raises(ConfigError, match=r"unknown field 'disabled'.*remove-key"):
        create_app(log, FILE)
