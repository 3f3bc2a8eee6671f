from django.apps import AppConfig


class CheckpointsConfig(AppConfig):
    name = "dynapoll.django.checkpoints"
    label = "dynapoll_checkpoints"
    default_auto_field = "django.db.models.BigAutoField"
