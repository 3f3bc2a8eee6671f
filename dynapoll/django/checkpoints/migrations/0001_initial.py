from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [  # noqa: RUF012
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=255)),
                ("version", models.PositiveSmallIntegerField()),
                ("holder", models.CharField(default="", max_length=255)),
                ("beat", models.BigIntegerField(default=0)),
                ("term", models.FloatField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Part",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.PositiveIntegerField()),
                ("text", models.TextField()),
                (
                    "checkpoint",
                    models.ForeignKey("dynapoll_checkpoints.checkpoint", on_delete=models.CASCADE),
                ),
            ],
        ),
    ]
