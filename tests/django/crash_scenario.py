"""Three copies of a ``TableCommand`` write a row for each event to PostgreSQL."""

import contextlib
import os
import sys
import time

from tests.support import stream_hosts
from tests.support.crashes import Scenario
from tests.support.servers import ROOT, complete
from tests.support.stream import Simulator

BLOWS = ["kill", "freeze", "terminate", "restart_the_database"]
_MANAGE = [sys.executable, "-m", "django"]


def project_environment(cluster=None, mariadb_port=""):
    return {
        "DJANGO_SETTINGS_MODULE": "tests.support.django_mirror.settings",
        "MIRROR_POSTGRES_PORT": str(cluster.port) if cluster else "",
        "MIRROR_MARIADB_PORT": str(mariadb_port),
        "PYTHONPATH": str(ROOT),
    }


class Commands(Scenario):
    """Each write is to an item of its own, so no order is promised among them."""

    copies_at_once, timeout = 3, 60

    def __init__(self, cluster):
        self.cluster, self.simulator = cluster, Simulator(shards=2)

    def set_up(self):
        self.keys = self.writes
        environment = os.environ | project_environment(self.cluster)
        # So that a holder that is frozen in a batch loses it, after one and a half leases.
        environment["PGOPTIONS"] = "-c idle_in_transaction_session_timeout=1500"
        complete([*_MANAGE, "migrate", "--run-syncdb"], env=environment).check_returncode()
        url = self.stack.enter_context(stream_hosts.on_loopback(self.simulator))
        log = self.stack.enter_context(open("copies.log", "w"))  # noqa: SIM115
        flags = ["--checkpoint", "db:mirror", "--lease", 1, "--since", "oldest"]
        flags += ["--endpoint-url", url, "--interval", 0.05, "--max-backoff", 0.2, "--work", 0.002]
        return [*_MANAGE, "mirror", *flags], {"env": environment, "stdout": log, "stderr": log}

    def write(self, numbers):
        with stream_hosts.lock:
            for stamp in numbers:
                self.simulator.put({"workflow_id": f"wf-{stamp % 50}", "timestamp": stamp})

    def count(self):
        return self.cluster.query("SELECT count(DISTINCT stamp) FROM django_mirror_row")[0][0]

    def holder(self, least):
        if self.count() <= least:
            return None
        names = self.cluster.query("SELECT holder FROM dynapoll_checkpoints_checkpoint")
        return next((c for c in self.copies for (name,) in names if f":{c.pid}:" in name), None)

    def strike(self, blow, holder):
        time.sleep(self.chance.uniform(0, 0.2))  # Progress shows at a commit, so move past it.
        super().strike(blow, holder)

    def restart_the_database(self, holder):
        self.cluster.stop(), self.cluster.start()

    def finish(self, holder):
        with contextlib.suppress(AssertionError):  # What never comes is counted as lost.
            self.wait(lambda: self.count() == self.writes)

    def handled(self):
        rows = self.cluster.query("SELECT stamp FROM django_mirror_row")
        return [int(stamp) for (stamp,) in rows]
