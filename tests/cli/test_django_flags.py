"""Which Django commands take ``tail``'s own flags. Django is global, so it runs in a child."""

import sys

from tests.support.servers import process

SCRIPT = """
import django
from django.conf import settings
from django.core.management import call_command, execute_from_command_line
settings.configure(INSTALLED_APPS=["dynapoll.django"])
django.setup()
from dynapoll.django import PollingCommand, TableCommand

for base in (PollingCommand, TableCommand):
    parser = base().create_parser("manage.py", "mine")
    for flag in ("-n", "--last", "--where", "--require-events"):
        parser.add_argument(flag)
call_command("dynapoll_tail", "wf", last=2, where="n=1", no_follow=True)
execute_from_command_line("manage.py dynapoll_tail typo -n 1 --no-follow --require-events".split())
"""


def test_tail_takes_them_and_subclasses_may_have_their_own(moto_table):
    moto_table.put(1, 2, n=1)
    moto_table.put(3)
    with process([sys.executable, "-c", SCRIPT]) as child:
        out, err = child.communicate(timeout=60)
    assert (child.returncode, len(out.splitlines()), "Found no events" in err) == (3, 1, True), err
