"""What is given as ``checkpoint=`` is never taken for a new, empty checkpoint by mistake."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from dynapoll import CheckpointError, InputError, follow


@pytest.mark.parametrize("target", ["db:orders", " DB:orders"])
def test_db_name_is_refused_outside_django(memory, target):
    memory.put(1, kind="workflow_complete")
    with pytest.raises(InputError, match=r"DatabaseCheckpoint\('orders'\)"):
        list(follow("wf", 10, checkpoint=target))
    assert os.listdir() == []


@pytest.mark.parametrize(
    "target",
    [
        "dynamodb:orders",
        "sqlite:orders.db",
        "file:orders.json",
        "redis:6379",
        "s3:/bucket/orders",
        "jdbc:postgresql://db/shop",
        "my-store://orders",
        "ann:hunter2@db:5432",
        "host=db dbname=shop",
    ],
)
def test_an_address_is_refused(memory, target):
    memory.put(1, kind="workflow_complete")
    with pytest.raises(InputError, match="isn't a path or dynamodb://TABLE/NAME"):
        list(follow("wf", 10, checkpoint=target))
    assert os.listdir() == []


@pytest.mark.parametrize(
    "target", ["./db:orders", Path("db:orders"), "order:1.json", "user:ann@example.com.json"]
)
def test_a_path_may_have_a_colon(memory, target):
    memory.put(1, kind="workflow_complete")
    assert len(list(follow("wf", 10, checkpoint=target))) == 1
    assert Path(target).exists()


@pytest.mark.parametrize("blank", ["", b""])
def test_a_store_whose_text_was_blanked_does_not_start_afresh(memory, blank):
    memory.put(1, kind="workflow_complete")
    store = SimpleNamespace(load=lambda: blank, save=(saves := []).append)
    with pytest.raises(CheckpointError, match="return None"):
        list(follow("wf", 10, checkpoint=store))
    assert saves == []
