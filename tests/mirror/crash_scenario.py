"""Two mirrors of one busy table, through kills, rollovers, a database restart and three gaps."""

import contextlib
import os
import subprocess
import threading

from tests.support.copies import in_order
from tests.support.crashes import Scenario
from tests.support.servers import DYNAPOLL, eventually, run
from tests.support.stream import DAY, Simulator
from tests.support.stream_hosts import lock, on_loopback

_MISHAPS = {10: "replace_the_stream", 18: "restart_the_database", 28: "have_a_gap_in_a_backfill"}
BLOWS = ["kill" if share % 2 else _MISHAPS.get(share) for share in range(40)]


class Mirrors(Scenario):
    """Rows hold no history, so ``run`` raises unless they end exact and ``--verify`` is right."""

    rollovers, timeout, window = 40, 300, (0.5, 1)

    def __init__(self, copy):
        self.copy, self.table, self.server = copy, {}, Simulator(shards=2)
        self.server.lag, self.server.empty_pages, self.server.scan_size = 0.2, 1, 500
        self.written, self.reads = -1, 0

    def set_up(self):
        self.keys = self.writes // 5
        url = self.stack.enter_context(on_loopback(self.server))
        self.environment = os.environ | {"DYNAPOLL_ENDPOINT_URL": url}
        flags = ["--stream-delay", "0.3", "--interval", "0.05", "--max-backoff", "0.2"]
        options = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        return [*DYNAPOLL, "mirror", self.copy.target, *flags], options | {"env": self.environment}

    def supervise(self):
        """A mirror may end by itself, and is then started again, as a service would be."""
        for mirror in [mirror for mirror in self.copies if mirror.poll() is not None]:
            self.reap(mirror)
            self.replace()

    def write(self, numbers):
        if not numbers.start:
            eventually(lambda: not self.is_backfilling(), self.timeout)
        self.reads = self.server.calls["GetRecords"] + self.chance.randint(5, 40)
        super().write(numbers)

    def put(self, number):
        self.change(1)
        self.written = number

    def change(self, count):
        for _ in range(count):
            key = self.chance.randrange(self.keys)
            item = {"workflow_id": f"wf-{key % 50}", "timestamp": key}
            with lock:
                if self.chance.random() < 0.25 and self.table.pop(key, None):
                    self.server.remove(item, expired=key % 2)
                else:
                    self.table[key] = item | {"number": self.counts["writes"]}
                    self.server.put(self.table[key])
            self.counts["writes"] += 1

    def holder(self, least):
        """The older mirror, once the stream has been read a few more times."""
        is_due = self.written >= least and self.server.calls["GetRecords"] > self.reads
        return is_due and self.copies[0]

    def roll_over(self):
        with lock:
            shards = self.server.open_shards
            self.server.roll_over(self.chance.choice(shards), children=1 + (len(shards) < 5))
            self.server.failures["GetRecords"] += ["InternalServerError"] * 2
        self.counts["rollovers"] += 1

    def replace_the_stream(self, holder):
        with lock:
            self.server.turn_off()
            self.change(self.keys // 20)
            self.server.turn_on(shards=2)
        self.counts["gaps"] += 1

    def be_down_for_two_days(self):
        while self.copies:
            self.kill(self.copies[0])
        self.change(self.keys // 20)
        self.server.skew += 2 * DAY
        self.replace()
        self.counts["gaps"] += 1

    def have_a_gap_in_a_backfill(self, holder):
        self.await_backfill()
        self.be_down_for_two_days()
        scans = self.server.calls["Scan"]
        self.server.scan_size = max(len(self.table) // 200, 1)
        self.wait(lambda: self.server.calls["Scan"] > scans + 20)
        assert self.is_backfilling()
        self.replace_the_stream(holder)
        self.server.scan_size = 500

    def restart_the_database(self, holder):
        if self.copy.is_postgres:
            self.copy.cluster.stop(), self.copy.cluster.start()
            self.counts["database restarts"] += 1

    def is_backfilling(self):
        with contextlib.suppress(self.copy.errors):
            return self.copy.query("SELECT is_backfilling FROM dynapoll_mirrors") != [(False,)]
        return True

    def await_backfill(self):
        self.wait(lambda: not self.is_backfilling())

    def verify_while_writing(self):
        done = threading.Event()

        def write():
            while not done.wait(0.01):
                self.change(5)

        (writer := threading.Thread(target=write)).start()
        try:
            result = run("mirror", self.copy.target, "--verify", env=self.environment)
        finally:
            done.set(), writer.join()
        return result.returncode, sorted(line.split()[0] for line in result.stdout.splitlines())

    def is_exact(self):
        return self.copy.items() == in_order(self.table.values())

    def plant_faults(self):
        """In rows that the writers leave alone."""
        with lock:
            for key in (-1, -2):
                self.table[key] = {"workflow_id": "planted", "timestamp": key}
                self.server.put(self.table[key])
        self.wait(self.is_exact)
        self.copy.query("DELETE FROM workflow_events WHERE sort_key = -1")
        self.copy.query("UPDATE workflow_events SET item = '{}' WHERE sort_key = -2")
        key_hash = ", 'x'" * self.copy.is_postgres
        self.copy.query(f"INSERT INTO workflow_events VALUES ('planted', -3, '{{}}', 0{key_hash})")

    def finish(self, holder):
        self.wait(self.is_exact)
        self.await_backfill()
        assert self.verify_while_writing() == (0, [])
        self.plant_faults()
        assert self.verify_while_writing() == (1, ["different", "extra", "missing"])
