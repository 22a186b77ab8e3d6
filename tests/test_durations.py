import math
from datetime import timedelta

import pytest

from tightrein import ConfigError
from tightrein.durations import seconds


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("250ms", 0.25),
        ("90s", 90),
        ("15m", 900),
        ("1.5h", 5400),
        ("1h 30m", 5400),
        ("7d", 604_800),
        ("2w", 1_209_600),
        (30, 30),
        (0.5, 0.5),
        (timedelta(days=1, seconds=1), 86_401),
    ],
)
def test_a_duration_is_read_as_seconds(written, expected):
    assert seconds(written) == expected


@pytest.mark.parametrize(
    "wrong", ["", "24", "h", "1M", "1 month", "-1h", "0s", "1h30", 0, -1, True, None, math.nan, math.inf, timedelta(0)]
)
def test_anything_else_is_refused_by_the_name_of_its_setting(wrong):
    with pytest.raises(ConfigError, match=r'^every=.* is not a length of time. Write "90s"'):
        seconds(wrong, "every=")
