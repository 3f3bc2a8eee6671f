"""A table in memory behind a real boto3 session, for tests that steer single requests."""

import json
import threading

from tests.support import in_memory


class MemoryTable:
    """Answers queries on a numeric sort key, and denies every other request.

    ``before_reply`` runs once the items are chosen.
    """

    def __init__(self):
        self.items = {}
        self.queries = []
        self.failures = []
        self.page_size = 1000
        self.before_reply = lambda query: None
        # Gives the error code, if any, with which to refuse a page of these items.
        self.refuse = lambda query, items: None
        in_memory.answer_everything(self.answer)

    def put(self, *stamps, kind="note", workflow="wf"):
        for stamp in stamps:
            self.items[workflow, stamp] = {
                "workflow_id": {"S": workflow},
                "timestamp": {"N": str(stamp)},
                "event_type": {"S": kind},
            }

    def hang_next_query(self):
        gate = Gate()

        def hang(query):
            self.before_reply = lambda query: None
            gate.block()

        self.before_reply = hang
        return gate

    def answer(self, operation, request):
        query = json.loads(request)
        if "KeyConditionExpression" not in query:
            return 400, {}, b'{"__type": "AccessDeniedException", "message": "No"}'
        self.queries.append(query)
        status, body = 200, self._page(query)
        if code := self.failures.pop(0) if self.failures else self.refuse(query, body["Items"]):
            status, body = 400, {"__type": code, "message": "Refused"}
        self.before_reply(query)
        return status, {}, json.dumps(body).encode()

    def _page(self, query):
        values = query["ExpressionAttributeValues"]
        start = query.get("ExclusiveStartKey", {}).get("timestamp") or values.get(":lastTimestamp")
        after = float(start["N"]) if start else float("-inf")
        through = float(values.get(":through", {"N": "inf"})["N"])
        workflow, items = values[":wfId"]["S"], self.items.copy()
        keys = [key for key in items if key[0] == workflow and after < key[1] <= through]
        keys.sort(reverse=not query["ScanIndexForward"])
        page = [items[key] for key in keys[: query.get("Limit", self.page_size)]]
        body = {"Items": page}
        if len(page) < len(keys):
            body["LastEvaluatedKey"] = {
                name: page[-1][name] for name in ("workflow_id", "timestamp")
            }
        return body


class Gate:
    """Holds a thread at one point until the test lets it go."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()
        self._gave_up = False

    def block(self, *_):
        self._reached.set()
        self._gave_up |= not self._opened.wait(30)
        assert not self._gave_up

    def wait_until_reached(self):
        assert self._reached.wait(10)

    def open(self):
        self._opened.set()
        # dynapoll catches the failure in block(), so the test's own thread has to repeat it.
        assert not self._gave_up, "something waited for the thread that was held"


class MemoryStore:
    """A user's own checkpoint store."""

    def __init__(self):
        self.saves = []
        self.threads = set()

    def load(self):
        return self.saves[-1] if self.saves else None

    def save(self, text):
        self.saves.append(text)
        self.threads.add(threading.current_thread())


def stamps(events):
    return [event.timestamp for event in events]
