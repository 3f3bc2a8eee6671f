from dynapoll.django import TableCommand
from tests.support.django_mirror.models import Row


class Command(TableCommand):
    def handle_batch(self, events):
        Row.objects.bulk_create(Row(stamp=event.timestamp, data=event.data) for event in events)
