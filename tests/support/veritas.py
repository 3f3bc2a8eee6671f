"""A small Veritas Kanban server, whose activity records mislead as the real one's do."""

from datetime import UTC, datetime, timedelta


class Veritas:
    def __init__(self):
        self.now = datetime(2026, 3, 1, tzinfo=UTC)
        self.board, self.away, self.activity = {}, {}, []
        self.logged = self.whole_reads = 0

    def tick(self, seconds=0.01):
        self.now += timedelta(seconds=seconds)
        return self.now.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def write(self, task_id, **fields):
        """Create or change a task and log nothing, as a GitHub sync does."""
        stamp = self.tick()
        task = self.board.get(task_id, {"id": task_id, "status": "todo", "created": stamp})
        task = task | fields | {"updated": stamp, "revision": task.get("revision", 0) + 1}
        self.board[task_id] = {name: value for name, value in task.items() if value is not None}

    def log(self, kind, task_id, **details):
        self.logged += 1
        record = {"id": f"act{self.logged}", "type": kind, "taskId": task_id, "actor": "bot"}
        extras = {"agent": self.board.get(task_id, {}).get("agent"), "details": details}
        extras = {name: value for name, value in extras.items() if value}
        self.activity.append(record | extras | {"timestamp": self.tick()})

    def create(self, task_id, project="red", **fields):
        self.write(task_id, project=project, **fields)
        self.log("task_created", task_id, project=project)

    def edit(self, task_id, **fields):
        self.write(task_id, **fields)
        self.log("task_updated", task_id)

    def move(self, task_id, status, logged_from=None, records=1):
        before = logged_from or self.board[task_id]["status"]
        self.write(task_id, status=status)
        for _ in range(records):
            self.log("status_changed", task_id, status=status, **{"from": before})

    def finish_by_agent(self, task_id):
        self.write(task_id, status="done")
        self.log("agent_completed", task_id)

    def comment(self, task_id, text="Hi"):
        self.write(task_id, comments=[*self.board[task_id].get("comments", []), {"text": text}])
        self.log("comment_added", task_id, author="TARS", preview=text)

    def remove(self, task_id, kind="task_archived"):
        self.away[task_id] = self.board.pop(task_id)
        self.log(kind, task_id)

    def archive_sprint(self, sprint):
        for task_id in [key for key, task in self.board.items() if task.get("sprint") == sprint]:
            self.away[task_id] = self.board.pop(task_id)
        self.log("sprint_archived", sprint)

    def restore(self, task_id):
        self.board[task_id] = self.away.pop(task_id)
        self.move(task_id, "done", logged_from="archived")

    def promote(self, task_id):
        if task_id in self.away:
            self.board[task_id] = self.away.pop(task_id)
        self.write(task_id, status="todo")
        self.log("task_promoted", task_id)

    def body(self, since):
        self.whole_reads += since.startswith("1970")
        tasks = [task for task in self.board.values() if task["updated"] >= since]
        activity = [record for record in self.activity[::-1] if record["timestamp"] >= since]
        changes = {"tasks": {"created": [], "updated": tasks}, "activity": activity[:5000]}
        return {"success": True, "data": {"until": self.tick(), "changes": changes}}

    def answer(self, exchange):
        exchange.reply(200, self.body(exchange.query["since"]))
