from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from tightrein import ToolError
from tightrein.apps.scaffold import review, wiring
from tightrein.apps.scaffold.masking import masked
from tightrein.apps.scaffold.patch import Patch, decoded
from tightrein.apps.scaffold.trial import fault

LINES = st.lists(st.sampled_from(["a", "", "好", "-- a/x", "@@ -1 +1 @@", "diff --git a/f b/f", "\x0c\u2028"]))


@given(LINES, LINES, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from([0, 3]))
def test_a_diff_gives_the_new_text_in_the_old_form_however_often_it_is_applied(old, new, ending, encoding, context):
    def saved(lines):
        return "".join(line + ending for line in ["first", *lines]).encode(encoding)

    Path("f").write_bytes(saved(old))
    (patch := Patch()).add("f", saved(old), decoded(saved(new)), context)
    for _ in range(2):
        patch.apply(Path())
        assert Path("f").read_bytes() == saved(new)


def test_a_coding_line_mixed_endings_and_an_unended_last_line_are_kept():
    Path("f").write_bytes(old := "# coding: gbk\r\n# 设置\nx = 1".encode("gbk"))
    (patch := Patch()).add("f", old, decoded(old) + "\n# 新\n")
    patch.apply(Path())
    assert Path("f").read_bytes() == old + "\r\n# 新\r\n".encode("gbk")


def test_a_link_made_after_the_diff_is_not_followed(folder):
    (patch := Patch()).add("notes/views.py", None, "x = 1\n")
    for name in ("site", "elsewhere"):
        Path(name).mkdir()
    Path("site/notes").symlink_to(folder / "elsewhere")
    with pytest.raises(ToolError, match="symbolic link"):
        patch.apply(Path("site"))
    assert not list(Path("elsewhere").iterdir())


@pytest.mark.parametrize(
    "value",
    [
        '= ["a"]',
        '= (\n\t"a",\n)',
        '= [\n    "a"  # last, really\n]',
        ': list = [] + [\n"a",\n]',
        '= [\n "a",\n # "b",\n]',
    ],
)
def test_the_app_is_installed_and_routed_by_adding_lines(value):
    exec(new := wiring.installed(old := f"INSTALLED_APPS {value}\nX = 1", "notes"), names := {})
    assert list(names["INSTALLED_APPS"]) == ["a", "notes"] and set(old.split("\n")) < set(new.split("\n"))
    above, imports, below = wiring.routed(f'"""Routes."""\nurlpatterns {value}', "notes").split("\n", 2)
    assert (above, imports) == ('"""Routes."""', "from django.urls import include, path")
    exec(below, names := {"path": lambda route, view: route, "include": str})
    assert list(names["urlpatterns"]) == ["notes/", "a"]


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        ("", "def v(r): return N.objects.all()  # csrf_exempt, save()", ""),
        ("", "def v(r): N.objects.get().delete()", "delete unguarded"),
        ("", "@login_required\ndef v(r): n.tags.add(1)", "auth write"),
        ("", "def v(r):\n if r.user.has_perm('x'): n.save()", "auth write"),
        ("", "def v(r):\n r.user.is_staff = True\n r.user.save()", "auth unguarded write"),
        ("", "def v(r): n.archive()", "unguarded write"),
        ("", "from d import csrf_exempt as ok\n@ok\ndef v(r): pass", "csrf"),
        ("", "def v(r): c.execute('drop table x')", "sql unguarded"),
        ("", "class V(DeleteView): pass", "delete unguarded"),
        ("", "class V(LoginRequiredMixin, CreateView): pass", "auth write"),
        ("@login_required\ndef v(r): n.save()", "def v(r): n.save()", "auth unguarded"),
        ("def v(r): n.save()", "import os\ndef v(r): n.save()", ""),
    ],
)
def test_database_and_permission_code_is_flagged(old, new, kinds):
    models = "class N(Model):\n def archive(self): self.save()"
    found = review.flags({"a/models.py": (models, models), "a/views.py": (old, new)})
    assert sorted({kind for kind, _ in found}) == kinds.split()


@pytest.mark.parametrize(
    "body",
    ["pass", "self.assertTrue(True)", "self.assertEqual(x, x)", "assert 1", "try: assert x\n  except Exception: pass"],
)
def test_a_test_that_cannot_fail_is_refused(body):
    assert "assert nothing: T.test_it" in fault("tests.py", f"class T(TestCase):\n def test_it(self):\n  {body}\n")


@pytest.mark.parametrize("source", ["# coding: utf-7\nx = 1\n", "x = 1  # \rimport os\n", "x = '\u202e'\n"])
def test_code_that_would_read_otherwise_than_it_runs_is_refused(source):
    assert "hide code" in fault("views.py", source)


@pytest.mark.parametrize(
    "line",
    [
        "SECRET_KEY: str = os.environ.get('KEPT', 'hush')",
        "SECRET_KEY_FALLBACKS = ['hush', b'hush', 'hush'.encode(), os.environ['KEPT']]",
        "a = 'hush'; b = f'{a}hush'; DATABASES = {'default': {'NAME': 'KEPT', 'PASSWORD': b}}",
        "D = dict(NAME='KEPT', password=7654321)  # was hush",
        "D = env('KEPT_PASSWORD', default='hush')",
        "os.environ.setdefault('KEPT_TOKEN', 'hush')",
        "D = parse('postgres://me:hush@KEPT/db?password=hush')",
        "SECRET_KEY = (BASE_DIR / 'KEPT').read_text() or b64decode('hush')",
        "AUTH_PASSWORD_VALIDATORS = [{'NAME': 'KEPT'}]",
        "SECRET_KEY = 'hush",
    ],
)
def test_settings_lose_their_secrets_and_nothing_else(line):
    compile(new := masked(line.encode()), "settings.py", "exec")
    assert "hush" not in new and "7654321" not in new and ("KEPT" in new) == ("KEPT" in line)
