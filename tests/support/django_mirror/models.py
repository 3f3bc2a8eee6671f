from django.db import models


class Row(models.Model):
    """It has no unique key, so an event that is handled twice shows."""

    stamp = models.BigIntegerField()
    data = models.JSONField(default=dict)


class Note(models.Model):
    row = models.ForeignKey(Row, models.CASCADE)
