import pytest

from dynapoll.terminal.cells import fit


@pytest.mark.parametrize(
    ("text", "fitted"),
    [
        ("abcde", "abc…"),
        ("日本語", "日… "),
        ("e\u0301", "e\u0301   "),
        ("กิน", "กิน  "),
        ("a\u200bb", "a\u200bb  "),
        ("👩\u200d💻", "👩\u200d💻  "),
        ("❤\ufe0f", "❤\ufe0f  "),
        ("\n", "\\n  "),
    ],
)
def test_a_column_is_measured_in_terminal_cells(text, fitted):
    assert fit(text, 4) == fitted
