import os
import signal
import subprocess
import sys

import pytest

from jettag.errors import JettagError
from jettag.runtime.files import (
    ABANDONED_SECONDS,
    OutputMarker,
    check_output,
    is_earlier_output,
    remove_partial_files,
    write_atomically,
    write_bytes,
)

KILLED_WRITER = """
import os, sys
from jettag.runtime.files import write_atomically
with write_atomically(sys.argv[1]) as temporary_path:
    temporary_path.write_text("half")
    os.kill(os.getpid(), 9)
"""


def test_remove_partial_files_deletes_only_those_of_dead_writers(tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "a.h5"]).returncode == -signal.SIGKILL
    )
    (killed,) = tmp_path.iterdir()
    other_host, idle, user_file = (
        tmp_path / f".partial-{name}" for name in ("0123abcd_7_x-b.h5", "0123abcd-c.h5", "notes")
    )
    for path in (other_host, idle, user_file):
        path.touch()
    for path in (idle, user_file):
        os.utime(path, (0, path.stat().st_mtime - ABANDONED_SECONDS - 1))
    with write_atomically(tmp_path / "d.h5") as live:
        live.touch()
        assert not killed.exists()
        remove_partial_files(tmp_path)
        assert set(tmp_path.iterdir()) == {live, other_host, user_file}
    remove_partial_files(tmp_path, ["b.h5"])
    assert set(tmp_path.iterdir()) == {tmp_path / "d.h5", user_file}


def test_check_output_refuses_protected_files(tmp_path):
    for name in ("run/run.json", "jets.h5"):
        write_bytes(tmp_path / name, b"{}")
    (tmp_path / "link.h5").symlink_to("jets.h5")
    os.mkfifo(tmp_path / "pipe")
    protected = {
        "run/metrics.json": "training run",
        "link.h5": "an input",
        "run": "directory",
        "pipe": "regular file",
    }
    for name, cause in protected.items():
        with pytest.raises(JettagError, match=f"{name}: .*{cause}"):
            check_output(tmp_path / name, inputs=[tmp_path / "jets.h5"], overwrite=True)
    for overwrite, remedy in ((False, "overwrite=True"), (None, "not an earlier output")):
        with pytest.raises(JettagError, match=remedy):
            check_output(tmp_path / "jets.h5", overwrite=overwrite)
    check_output(tmp_path / "jets.h5", overwrite=True)
    check_output(tmp_path / "jets.h5", marker=OutputMarker(text="{}"))
    check_output(tmp_path / "metrics.json")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", True),
        (b'{"jets": 1, "auc": 1, "unusable": 0}', True),
        (b'{"jets": 1}', False),
        (b'{"mine": 1, "jets": 1, "unusable": 0}', False),
        (b'{"jets": 1, "unusable": 0, "training": {}}', False),
        (b'["jets", "unusable"]', False),
        (b"\x89HDF", False),
    ],
)
def test_is_earlier_output_with_json_keys_matches_only_that_object(tmp_path, content, expected):
    (path := tmp_path / "a.json").write_bytes(content)
    marker = OutputMarker(json_keys=("jets", "unusable"), excluded_keys=("training",))
    assert is_earlier_output(path, marker) is expected
    assert not is_earlier_output(path, OutputMarker(text="<footer>"))
