"""A password in a URL is never printed, wherever the URL was given."""

import pytest

from dynapoll._util.text import without_password


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:hunter2@db/shop", "postgresql://ann:***@db/shop"),
        ("redis://:hunter2@cache:6379/0", "redis://:***@cache:6379/0"),
        ("https://ann:h@u/n#t?e:r 2@db", "https://ann:***@db"),
        ("https://ann@corp.com:hunter2@db", "https://ann@corp.com:***@db"),
        ("https://ann:1234@db", "https://ann:***@db"),
        ("postgres:/ann:hunter2@db", "postgres:/ann:***@db"),
        ("http//ann:hunter2@db", "http//ann:***@db"),
        ("not 'ann:hunter2@db:8000'.", "not 'ann:***@db:8000'."),
        ("'redis://db?password=hunter2'", "'redis://db?password=***'"),
        ("postgres://db?PASSWORD=hunter2&user=ann", "postgres://db?PASSWORD=***&user=ann"),
        ("host=db password = 'hunter 2' user=ann", "host=db password = *** user=ann"),
        ("a://b:hunter2@c, then d://e:hunter2@f.", "a://b:***@c, then d://e:***@f."),
    ],
)
def test_a_password_is_hidden(text, shown):
    assert without_password(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ann@db:5432/shop",
        "Denied at http://localhost:8000: arn:aws:sts::1:assumed-role/dev/ann@example.com",
        "http://[::1]:8000 refused ann@example.com",
        "dynamodb://checkpoints/user:ann@example.com",
        "user:ann@example.com",
    ],
)
def test_text_with_no_password_is_left_alone(text):
    assert without_password(text) == text
