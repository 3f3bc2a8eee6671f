"""What every shared store promises. ``test_databases.py`` runs this inside a project."""

import pytest

from dynapoll.django import DatabaseCheckpoint
from tests.checkpoints import contract


class TestDatabaseCheckpoint(contract.SharedContract):
    @pytest.fixture
    def target(self, transactional_db):
        return DatabaseCheckpoint("contract")
