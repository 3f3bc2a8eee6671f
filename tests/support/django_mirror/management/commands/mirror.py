import time

from dynapoll.django import TableCommand
from tests.support.django_mirror.models import Row


class Command(TableCommand):
    def add_arguments(self, parser):
        super().add_arguments(parser)
        parser.add_argument("--work", type=float, default=0, help="Seconds for each event.")

    def handle(self, *args, **options):
        self.work = options["work"]
        super().handle(*args, **options)

    def handle_event(self, event):
        Row.objects.create(stamp=event.timestamp, data=event.to_dict())
        if self.work:
            time.sleep(self.work)
