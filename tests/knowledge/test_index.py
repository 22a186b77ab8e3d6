import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tightrein import ConfigError, Knowledge


def sources(knowledge, query):
    return [hit.source for hit in knowledge.search(query)]


def fill(docs, files):
    for number in range(files):
        (docs / f"note{number}.txt").write_text(f"Locker n{number} is green.")
        os.utime(docs / f"note{number}.txt", (1, 1))


def test_edits_additions_renames_and_deletions_are_seen_by_the_next_search(docs):
    knowledge = Knowledge("docs")
    (docs / "a.txt").write_text("otters")
    assert sources(knowledge, "otter") == ["docs/a.txt"]
    before = (docs / "a.txt").stat()
    (docs / "a.txt").write_text("eagles")
    os.utime(docs / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))  # as within one tick of the clock
    assert (sources(knowledge, "otter"), sources(knowledge, "eagle")) == ([], ["docs/a.txt"])
    (docs / "a.txt").rename(docs / "b.txt")
    assert sources(knowledge, "eagle") == ["docs/b.txt"]
    (docs / "b.txt").unlink()
    assert sources(knowledge, "eagle") == []


def test_only_what_changed_is_read_again_and_the_scores_are_those_of_a_new_index(docs, monkeypatch):
    fill(docs, 5)
    os.utime(docs / "policy.md", (1, 1))
    Knowledge("docs")
    read, read_bytes = [], type(docs).read_bytes
    monkeypatch.setattr(type(docs), "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    (docs / "note1.txt").write_text("Locker n1 is red now, not green.")
    knowledge = Knowledge("docs")
    assert read == ["note1.txt"]
    (docs / "note2.txt").unlink()
    (docs / "note3.txt").touch()
    assert knowledge.refresh() == ["docs/note2.txt"]
    assert set(knowledge.search("green locker", 9)) == set(Knowledge("docs", index="new.db").search("green locker", 9))


def test_a_large_folder_never_gives_stale_text_and_takes_in_new_files_unasked(docs):
    fill(docs, 250)
    knowledge = Knowledge("docs")
    (docs / "note7.txt").write_text("Locker n7 is red.")
    (docs / "note8.txt").rename(docs / "moved.txt")
    assert knowledge.search("n7")[0].text == "Locker n7 is red." and sources(knowledge, "n8") == ["docs/moved.txt"]
    (docs / "new.txt").write_text("otters")
    for _ in range(600):
        if knowledge.search("otter"):
            break
        time.sleep(0.1)
    assert sources(knowledge, "otter") == ["docs/new.txt"]


def test_several_paths_links_hidden_files_and_odd_names(docs, folder):
    (docs / "circle").symlink_to(docs)
    (docs / "dangling.md").symlink_to("nowhere")
    (docs / ".env").write_text("otters")
    (folder / "extra.txt").write_text("otters")
    knowledge = Knowledge(["docs", folder / "extra.txt", "docs/policy.md"])
    assert sources(knowledge, "otter") == [str(folder / "extra.txt")]
    assert sources(knowledge, "refund") == ["docs/policy.md"] and list(knowledge.unread) == ["docs/dangling.md"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_whose_name_is_not_utf8_is_read(docs):
    (docs / os.fsdecode(b"\xb2\xe2.txt")).write_text("otters")
    assert sources(Knowledge("docs"), "otter") == [r"docs/\xb2\xe2.txt"]


def test_the_index_is_private_ignored_by_git_and_never_among_the_documents(docs, folder, monkeypatch):
    index = Knowledge("docs").index
    assert index.is_relative_to(folder / ".tightrein") and (folder / ".tightrein/.gitignore").read_text() == "*\n"
    assert [path.stat().st_mode & 0o077 for path in (index, folder / ".tightrein")] == [0, 0]
    with pytest.raises(ConfigError, match="among the documents"):
        Knowledge("docs", index="docs/index.db")
    monkeypatch.chdir(docs)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    assert Knowledge(".").index.is_relative_to(folder / "cache") and os.listdir(docs) == ["policy.md"]


def test_a_file_that_is_not_this_index_is_refused_and_left_alone(docs, folder):
    (folder / "other.txt").write_text("Not a database, but long enough to be looked at.")
    with contextlib.closing(sqlite3.connect("app.db")) as db:
        db.execute("CREATE TABLE files (name)")
    Knowledge("other.txt", index="other.db")
    for index, said in {"other.txt": "cannot be used", "app.db": "not an index", "other.db": "is the index of"}.items():
        before = (folder / index).read_bytes()
        with pytest.raises(ConfigError, match=said):
            Knowledge("docs", index=index)
        assert (folder / index).read_bytes() == before


def test_a_deleted_or_outdated_index_is_rebuilt(docs):
    knowledge = Knowledge("docs")
    shutil.rmtree(".tightrein")
    assert sources(knowledge, "refund") == ["docs/policy.md"]
    with contextlib.closing(sqlite3.connect(knowledge.index)) as db, db:
        db.execute("UPDATE about SET format = 'older'")
        db.execute("DELETE FROM counts")
    assert sources(Knowledge("docs"), "refund") == ["docs/policy.md"]


def test_processes_and_threads_share_one_index(docs):
    fill(docs, 100)
    program = "from tightrein import Knowledge; print(len(Knowledge('docs').search('green', k=999)))"
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(subprocess.check_output, [[sys.executable, "-c", program]] * 4)) == {b"100\n"}
        knowledge = Knowledge("docs")

        def add_and_find(number):
            (docs / f"new{number}.txt").write_text(f"Shelf s{number} is green.")
            return sources(knowledge, f"s{number}")

        assert list(pool.map(add_and_find, range(30))) == [[f"docs/new{number}.txt"] for number in range(30)]
    assert len(knowledge.search("green", k=999)) == 130
