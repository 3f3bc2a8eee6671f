"""A workflow and a table's stream in memory, on loopback, in front of a checkpoint's DynamoDB."""

import json
import os

from tests.support import stream_hosts
from tests.support.memory import MemoryTable
from tests.support.stream import Simulator


class Sources(MemoryTable):
    """``answer`` serves the events table, and hands requests on others to ``pass_on``."""

    def __init__(self):
        self.items, self.page_size, self.stream = {}, 1000, Simulator()

    def answer(self, exchange):
        request = json.loads(exchange.body)
        if "RequestItems" in request or request.get("TableName") not in {None, self.stream.name}:
            self.pass_on(exchange)
        elif exchange.operation == "Query":
            exchange.reply(200, self._page(request))
        else:
            with stream_hosts.lock:
                status, _, body = self.stream.answer(exchange.operation, exchange.body)
            exchange.reply(status, body)

    def pass_on(self, exchange):
        exchange.forward(os.environ["DYNAPOLL_ENDPOINT_URL"])
