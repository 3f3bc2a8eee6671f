# Without its plugin, mypy can't infer the types of fields.
# mypy: disable-error-code="var-annotated"

from django.db import models


class Checkpoint(models.Model):
    """A checkpoint's lease. Each write updates this row first, and so locks it."""

    # A hash of the name, since MySQL ignores letter case and limits the length of a key.
    key = models.CharField(primary_key=True, max_length=64)
    name = models.CharField(max_length=255)
    version = models.PositiveSmallIntegerField()
    holder = models.CharField(max_length=255, default="")
    beat = models.BigIntegerField(default=0)
    term = models.FloatField(default=0)


class Part(models.Model):
    """A checkpoint's text is its parts, in order."""

    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE)
    number = models.PositiveIntegerField()
    text = models.TextField()
