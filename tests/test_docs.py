"""The manual, followed page by page in an empty folder."""

import inspect
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import attrs
import pytest

import dynapoll
from dynapoll import changes, testing
from tests.conftest import need
from tests.support import forked
from tests.support.servers import DYNAPOLL, ROOT, complete, on_a_port, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh|output)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SAVE_AS = re.compile(r"# (add to )?(\S+\.py)\n")
# In a quick run, these shell functions stand in for the programs.
FORKS = f"""
python() {{ {shlex.join([sys.executable, "-SP", forked.__file__])} "$@"; }}
dynapoll() {{ python -m dynapoll "$@"; }}
pytest() {{ python -m pytest "$@"; }}
"""


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def succeed(*command):
    result = complete(command, 100)
    assert result.returncode == 0, f"{command[-1]}\n{result.stdout}\n{result.stderr}"
    return result.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(read(p))], ids=lambda p: p.name)
def test_the_snippets_run(page, dynapoll_table, monkeypatch, stack):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    text = read(page)
    if "localhost:3001" in text:
        if not shutil.which("curl"):
            need(False, "curl")
        key = run("changes", "add-key", "admin", "--write").stdout.strip()
        monkeypatch.setenv("DYNAPOLL_API_KEY", key)
        port, _ = stack.enter_context(on_a_port(*DYNAPOLL, "changes", "serve"))
        text = text.replace("localhost:3001", f"127.0.0.1:{port}")
    for language, code in BLOCK.findall(text):
        if language == "sh":
            printed = succeed("sh", "-ec", FORKS * forked.is_available() + code)
        elif language == "output":  # An ellipsis stands for any text within a line.
            assert re.fullmatch(".*".join(map(re.escape, code.split("…"))), printed), printed
        elif target := SAVE_AS.match(code):
            with open(target[2], "a" if target[1] else "w") as file:
                file.write(code)
        else:
            printed = succeed(sys.executable, "-c", code)


def test_the_reference_has_each_functions_real_signature():
    reference = read("docs/api.md").replace('"', "'")
    for package in (dynapoll, changes):
        public = [getattr(package, name) for name in package.__all__]
        for function in filter(inspect.isfunction, public):
            parameters = inspect.signature(function).parameters.values()
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
            assert f"`{function.__name__}{bare}`" in reference


def test_every_public_name_and_setting_is_in_the_manual():
    reference = read("docs/api.md") + read("docs/testing.md")
    for package in (dynapoll, changes, testing):
        for name in package.__all__:
            assert re.search(rf"`{getattr(package, name).__name__}\b", reference), name
    for field in attrs.fields(dynapoll.Config):
        assert f"`{field.name}`" in read("docs/settings.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE) if anchor else []
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]
