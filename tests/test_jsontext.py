import contextlib
import json

import pytest
from hypothesis import given, strategies as st

from tightrein.jsontext import read, to_text

leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)
objects = st.dictionaries(st.text(), values, min_size=1, max_size=3)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('```json\n{"a": [1, 2,],}\n```', {"a": [1, 2]}),
        ("{'a': True, 'b': None, 'c': 'it\\'s \"so\"'}", {"a": True, "b": None, "c": 'it\'s "so"'}),
        ("{a: 1, 城市: -2.5e3}", {"a": 1, "城市": -2500}),
        ('{"a": "http://x/*y*/", // why\n /* so */ "b": "True"}', {"a": "http://x/*y*/", "b": "True"}),
        ('{"a": "two\nlines\t"}', {"a": "two\nlines\t"}),
        pytest.param("{“city”：“成都”，“note”：“雨，带伞”}", {"city": "成都", "note": "雨，带伞"}, id="row 6"),
        ("｛＂a＂：［1，2］｝", {"a": [1, 2]}),
        ('{"a"："他说：“好，行”"，"b"：1}', {"a": "他说：“好，行”", "b": 1}),
        ("{“a”：“他说“好”了”}", {"a": "他说“好”了"}),
    ],
)
def test_damage_with_one_reading_is_mended(text, value):
    assert read(text) == value


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"a": 1 2}',
        '{"a": 1,000}',
        '{"a": }',
        '{"a": yes}',
        '{"a": 1 "b": 2}',
        '{"a": "say "hi" now"}',
        '{"a": 1} or {"a": 2}',
        '{"a": [1}',
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "C:\\dir"}',
        '```json\n{"a": 1}',
        "{“a”：“x”，b：“y”}",
        "[“x”，true，“y”]",
        "[“他说“好”，“行””]",
        '{“a”: “x", “b": “y”}',
    ],
)
def test_anything_ambiguous_is_refused(text):
    with pytest.raises(ValueError):
        read(text)


@given(objects)
def test_what_is_written_is_read_back_also_after_mending(value):
    assert read(to_text(value)) == read(f"```\n{json.dumps(value, indent=1)[:-1]},}}\n```") == value


@given(objects, st.sampled_from([to_text, repr]))
def test_no_unfinished_object_is_ever_completed(value, write):
    text = write(value)
    for end in range(len(text)):
        with pytest.raises(ValueError):
            read(text[:end])


@given(st.text("{}[]:,\"'“”：，\\/* \n`a1\ud800"))
def test_noise_gives_a_value_that_json_can_carry_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        value = read(text)
        assert json.loads(json.dumps(value)) == value


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("```", "a"),
        ("{", " "),
        ("{", "/*"),
        ("{", "“"),
        ("{“", "” "),
        ("{“”，", " "),
        ('{"', "\\"),
        ("", "["),
        ("{", "a:"),
    ],
)
def test_a_long_hostile_text_is_refused(start, unit):
    """At this length, quadratic work would not end."""
    with pytest.raises(ValueError):
        read(start + unit * 500_000 + "x")
