import os

import pytest

from jettag.errors import JettagError
from jettag.io.sources import find_sources
from jettag.runtime.files import RUN_RECORD_FILE, write_atomically


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"1")


def test_find_sources_in_directory_lists_nested_data_files(tmp_path):
    expected = ["a_2.root", "a_10.root.1", "b.PQ", "c.h5.gz", "d.h5", "more/deeper/e.parquet"]
    ignored = [
        "d.h5.gz",
        "notes.txt",
        "f.root.part",
        ".cache/g.npy",
        f"run/{RUN_RECORD_FILE}",
        "run/history.csv",
    ]
    create_files(tmp_path, *expected, *ignored)
    (tmp_path / "more/back").symlink_to(tmp_path)
    with write_atomically(tmp_path / "scores.root") as temporary_path:
        temporary_path.touch()
        sources = find_sources(tmp_path)
    assert [str(source.path.relative_to(tmp_path)) for source in sources] == expected
    assert all(source.is_from_directory for source in sources)


def test_find_sources_with_glob_of_directories_lists_their_files(tmp_path):
    create_files(tmp_path, "0000/a.root", "0001/a.root", "0002/log.txt")
    assert [source.table_name for source in find_sources(f"{tmp_path}/000*:tree")] == ["tree", "tree"]
    with pytest.raises(JettagError, match="0002: is a directory without data files"):
        find_sources(tmp_path / "0002")


def test_find_sources_with_repeated_file_lists_it_once(tmp_path):
    create_files(tmp_path, "a.root", "b.root")
    (tmp_path / "link.root").symlink_to("a.root")
    sources = find_sources(
        [f"{tmp_path}/b.root", f"top={tmp_path}/*.root", tmp_path, f"{tmp_path}/a.root:other"]
    )
    assert [(source.name, source.table_name, source.label) for source in sources] == [
        ("b.root", None, "top"),
        ("a.root", None, "top"),
        ("a.root", "other", None),
    ]
    with pytest.raises(JettagError, match="both the classes `top` and `qcd`"):
        find_sources({"top": tmp_path, "qcd": tmp_path / "a.root"})


def test_signature_after_local_change_differs(tmp_path):
    create_files(tmp_path, "a.root")
    (source,) = find_sources(tmp_path / "a.root")
    before = source.get_signature()
    assert before[:2] == (str(tmp_path / "a.root"), 1) and source.get_signature() == before
    os.utime(source.path, (1, 1))
    assert source.get_signature() != before
