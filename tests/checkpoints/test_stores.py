import pytest

from tests.checkpoints.contract import Contract, SharedContract


class TestFile(Contract):
    @pytest.fixture
    def target(self):
        return "position"


class TestDynamoDb(SharedContract):
    @pytest.fixture
    def target(self, table):
        return f"dynamodb://{table.name}-checkpoints/mirror"
