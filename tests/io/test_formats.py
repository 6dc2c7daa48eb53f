import gc
import gzip
import pickle
import subprocess
import sys
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import uproot

from jettag.errors import JettagError
from jettag.io.formats.memory import to_table
from jettag.io.sources import Source, find_sources
from tests.io.helpers import read_values

# Written by ROOT: four entries with 2, 3, 0 and 1 vectors, whose first components are these.
OBJECTS_FILE, RNTUPLE_FILE = (
    Path(__file__).parent / "files" / name for name in ("objects.root", "tuple.root")
)
FIRST_COMPONENTS = [[1, 2], [11, 12, 13], [], [31]]


def write_hdf5(path, **members):
    with h5py.File(path, "w") as file:
        file.update(members)
    return path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tlv.fP.fX", FIRST_COMPONENTS),
        ("split.fCoordinates.fPt", FIRST_COMPONENTS),
        ("whole.fCoordinates.fPt", FIRST_COMPONENTS),
        ("whole.fCoordinates.fM", [[0.125] * len(row) for row in FIRST_COMPONENTS]),
        ("floats_whole.fCoordinates.fE", [[100] * len(row) for row in FIRST_COMPONENTS]),
        ("xyzt.fCoordinates.fX", FIRST_COMPONENTS),
        ("one.fP.fX", [0, 1, 2, 3]),
        ("axis.fCoordinates.fPt", [0, 1, 2, 3]),
        ("fCoordinates.fPt", [0, 1, 2, 3]),
        ("leaves.n", [0, 2, 4, 6]),
    ],
)
def test_root_object_members_are_columns(name, expected):
    assert read_values(OBJECTS_FILE, name, block_size=3) == expected


def test_rntuple_object_members_are_columns():
    assert read_values(RNTUPLE_FILE, "parts.fCoordinates.fPt") == FIRST_COMPONENTS


def test_root_undecodable_class_is_named_in_error():
    with pytest.raises(JettagError, match="`clones` holds TClonesArray"):
        read_values(OBJECTS_FILE, "clones")


def test_delphes_references_match_candidate_ids(reference):
    path = reference / "delphes_events.root"
    refs, ids = (
        read_values(path, name) for name in ("JetPUPPI.Constituents.refs", "ParticleFlowCandidate.fUniqueID")
    )
    assert [len(jets) for jets in refs] == read_values(path, "JetPUPPI_size")
    assert all(set(jet) <= set(event) for jets, event in zip(refs, ids, strict=True) for jet in jets)


@pytest.mark.parametrize("block_size", [1, 4, 7, 100])
def test_root_read_with_any_block_size_returns_all_rows(tmp_path, block_size):
    lists = [[row] * (row % 3) for row in range(20)]
    with uproot.recreate(tmp_path / "a.root") as file:
        file.mktree("tree", {"x": "var * int64"})
        for start, stop in ((0, 4), (4, 5), (5, 20)):
            file["tree"].extend({"x": ak.Array(lists)[start:stop]})
    assert read_values(tmp_path / "a.root", "x", block_size) == lists


def test_root_file_without_events_has_zero_rows(tmp_path):
    with uproot.recreate(tmp_path / "a.root") as file:
        file.mktree("tree", {"x": "var * int64"})
    uproot.recreate(tmp_path / "b.root").close()
    assert read_values(tmp_path / "a.root", "x") == []
    with Source(tmp_path / "b.root").open_tables() as tables:
        assert [table.row_count for table in tables.values()] == [0]


@pytest.mark.parametrize("is_stored", [False, True])
def test_none_in_lists_is_missing_but_nan_is_not(tmp_path, is_stored):
    lists = {
        "x": [[1.0, None], [np.inf], []],
        "n": [[1, None], [2], None],
        "p4": [[[1, 2], None], [[3, 4]], []],
    }
    inputs = ak.Array(lists | {"records": [[{"a": 1}, None], [{"a": 2}], []]})
    if is_stored:
        ak.to_parquet(inputs, inputs := tmp_path / "a.parquet")
    assert read_values(inputs, "n") == read_values(inputs, "records.a") == [[1, None], [2], []]
    assert read_values(inputs, "p4[1] * n") == [[2, None], [8], []]
    assert read_values(inputs, "sum(n) + num(p4)") == [2, 3, 0]
    np.testing.assert_equal(read_values(inputs, "x - x"), [[0, None], [np.nan], []])


def test_hdf5_links_are_followed_or_reported(tmp_path):
    write_hdf5(tmp_path / "other.h5", **{"inner/w": [3, 4]})
    links = {
        "soft": h5py.SoftLink("/w"),
        "far": h5py.ExternalLink("other.h5", "/inner"),
        "up": h5py.SoftLink("/"),
    }
    path = write_hdf5(tmp_path / "a.h5", w=[1, 2], lost=h5py.ExternalLink("gone.h5", "/w"), **links)
    assert read_values(path, "soft + far/w") == [4, 6]
    assert read_values(path, "w", table_name="far") == [3, 4]
    with pytest.raises(JettagError, match=r"`lost` is a link to gone\.h5:/w, which is missing"):
        read_values(path, "lost")


def test_hdf5_virtual_dataset_sources_are_checked(tmp_path):
    layout = h5py.VirtualLayout((4,), int)
    for start, name in ((0, "a.h5"), (2, "b.h5")):
        write_hdf5(tmp_path / name, x=[start + 1, start + 2])
        layout[start : start + 2] = h5py.VirtualSource(name, "x", (2,))
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(tmp_path / "b.h5"):
        assert read_values(path, "x") == [1, 2, 3, 4]
    with pytest.raises(JettagError, match=r"all.h5: .* the rows of .*a.h5, so they would count twice"):
        find_sources(tmp_path)
    assert len(find_sources(tmp_path / "?.h5")) == 2
    (tmp_path / "all.h5.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(JettagError, match="only from a local file"):
        read_values(tmp_path / "all.h5.gz", "x")
    for members, cause in (({"x": [1]}, "shorter"), ({"y": [1, 2]}, "missing"), (None, "missing")):
        write_hdf5(tmp_path / "b.h5", **members) if members else (tmp_path / "b.h5").unlink()
        with pytest.raises(JettagError, match=f"source b.h5:x, which is {cause}"):
            read_values(path, "x")


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "a"}, {"mode": "r", "locking": False}])
def test_hdf5_file_open_in_this_process_is_readable(tmp_path, options):
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", x=[1, 2]), **options) as file:
        assert read_values(path, "x") == file["x"][:].tolist()


def test_hdf5_file_with_active_writer_raises(tmp_path):
    program = (
        "import h5py, sys; f = h5py.File(sys.argv[1], 'w', libver='latest'); f.flush(); print(); input()"
    )
    command = [sys.executable, "-u", "-c", program, tmp_path / "a.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(JettagError, match="is open for writing"):
            read_values(tmp_path / "a.h5", "x")
        writer.communicate(b"\n")


def test_hdf5_compound_datasets_are_readable_compressed(tmp_path):
    tracks = np.array([[(1, True), (2, False)]], [("pt", "f2"), ("valid", "?")])
    path = write_hdf5(tmp_path / "a.h5", tracks=tracks, jets=np.array([(9,)], [("pt", "f4")]))
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read_values(tmp_path / "a.h5.gz", "tracks.pt[tracks.valid] + jets.pt") == [[10]]
    assert read_values(write_hdf5(tmp_path / "b.h5", tracks=tracks), "pt + tracks.pt") == [[2, 4]]
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(path.read_bytes())[:-20])
    with pytest.raises(JettagError, match="is truncated"):
        read_values(tmp_path / "a.h5.gz", "jets.pt")


def test_get_value_names_of_compound_field_reads_attribute(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", jets=np.zeros(1, [("flavour", "i4"), ("pt", "f4")]), x=[1])
    with h5py.File(path, "a") as file:
        file["jets"].attrs["flavour"] = ["b", "c"]
    with Source(path).open_tables() as tables:
        assert [tables[""].get_value_names(name) for name in ("jets.flavour", "jets.pt", "x")] == [
            ["b", "c"],
            [],
            [],
        ]


@pytest.mark.parametrize("file_format", ["fixed", "table", "csv", "parquet", "memory"])
def test_frame_with_integer_column_names_is_readable(tmp_path, file_format):
    inputs = frame = pd.DataFrame(np.arange(24.0).reshape(2, 12))
    if file_format in ("fixed", "table"):
        frame.to_hdf(inputs := tmp_path / "a.h5", key="df", format=file_format)
    elif file_format != "memory":
        getattr(frame, f"to_{file_format}")(inputs := tmp_path / f"a.{file_format}")
    assert read_values(inputs, "`*`[1:11:3]") == frame.iloc[:, 1:11:3].to_numpy().tolist()
    assert read_values(inputs, "11") == [11, 23]


def test_data_frame_with_mixed_dtypes_is_readable():
    frame = pd.DataFrame(
        {
            "lists": [[1.0, 2.0], []],
            "arrays": [np.ones((1, 4)), np.ones((0, 4))],
            "n": pd.array([1, None], "Int64"),
            "ok": pd.array([True, None], "boolean"),
            "kind": pd.Categorical(["top", "qcd"]),
            "junk": [object(), object()],
        },
        pd.Index([7, 3], name="event"),
    )
    assert read_values(frame, "lists + event") == [[8, 9], []]
    assert read_values(frame, "arrays[3]") == [[1], []]
    assert read_values(frame, "fill_none(n + ok, 5) * (kind != 'w')") == [2, 5]
    assert read_values(pa.table({"x": [[1], [2, 3]]}), "x") == [[1], [2, 3]]
    with pytest.raises(JettagError, match="cannot be read as columns of numbers"):
        read_values(frame, "junk")


def test_to_table_with_lazy_array_loads_only_used_buffers():
    form, length, buffers = ak.to_buffers(ak.Array({"a": [[{"x": 1, "y": 2}], []], "b": [[3], [4]]}))
    loaded = []
    lazy = {key: lambda key=key: loaded.append(buffers[key].tolist()) or buffers[key] for key in buffers}
    table = to_table(ak.from_buffers(form, length, lazy))
    assert (table.names, loaded) == (["a.x", "a.y", "b"], [])
    assert table.read_first_row("sum(a.y)") == 2
    assert sorted(loaded) == [[0, 1, 1], [2]]


@pytest.mark.parametrize(
    "text",
    [
        "label,score\n1,0.5\n0,2\n",
        "\ufefflabel;score\r\n1;0,5\r\n0;2\r\n;\r\n",
        "My scores, 2024\nmade by me\n\nlabel\tscore\n1\t0.5\n\n0\t2",
        'Scores,,\n,"label","score"\n0,"1","0.5"\n1,"0","2"\n',
        "# label score\n1.0e+00 5e-1\n0.0e+00 2.0e+00\n",
        "label , score , note\nTRUE , .5 , caf\udce9\nFalse , +2 , \n",
    ],
)
def test_csv_dialects_are_detected(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode(errors="surrogateescape"))
    assert read_values(tmp_path / "a.csv", "label + score") == [1.5, 2]


@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_csv_quoted_line_breaks_stay_in_their_cell(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("jettag.io.formats.csv.BLOCK_BYTES", block_bytes)
    (path := tmp_path / "a.csv").write_text(
        'name,label,score\n"a\n\n1,2,3\n",0,0.3\n5" pipe,1,0.7\n"""b""",0,1\n'
    )
    assert read_values(path, "score") == [0.3, 0.7, 1]
    assert read_values(path, "name")[0] == "a\n\n1,2,3"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1,050\t0.5\n900\t0.25", None),
        ("1,050\t1\n900\t0", None),
        ("1.050;0,5\n900;0,25", None),
        ("1,050\t0,5\n900\t0,25", [1.05, 900]),
        ("1,050;1\n900;0", [1.05, 900]),
        ("1.050\t0.5\n900\t0.25", [1.05, 900]),
    ],
)
def test_csv_possible_thousands_separator_raises(tmp_path, rows, expected):
    (path := tmp_path / "a.csv").write_text(("weight;score\n" if ";" in rows else "weight\tscore\n") + rows)
    if expected:
        assert read_values(path, "weight") == expected
    else:
        with pytest.raises(JettagError, match=r"`weight` holds 1.050.*thousands"):
            read_values(path, "weight")


def test_csv_types_widen_in_later_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("jettag.io.formats.csv.BLOCK_BYTES", 1)
    (path := tmp_path / "a.csv").write_text(f"event,w,kind\n{2**63 + 1},1,top\n3,0.5,7\n")
    assert [read_values(path, name) for name in ("event", "w", "kind")] == [
        [2**63 + 1, 3],
        [1, 0.5],
        ["top", "7"],
    ]


@pytest.mark.parametrize("text", ["1,0.5\n0,0.2\n", "1;0.5\n", "top,0.5\nqcd,0.2\n"])
def test_csv_without_header_raises(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(JettagError, match="no header line"):
        read_values(tmp_path / "a.csv", "label")


@pytest.mark.parametrize(
    ("last_line", "message"), [("b,0,0.\0", "NUL byte"), ("Total,1,0.5", "row of totals")]
)
def test_csv_with_invalid_last_line_raises(tmp_path, last_line, message):
    (tmp_path / "a.csv").write_text(f"sample,label,score\na,1,0.5\n{last_line}\n")
    with pytest.raises(JettagError, match=message):
        read_values(tmp_path / "a.csv", "label")


@pytest.mark.parametrize("units", [",,MeV", "-,-,[GeV/c]"])
def test_csv_with_units_row_raises(tmp_path, units):
    (tmp_path / "a.csv").write_text(f"label,score,pt\n{units}\n1,0.5,600\n")
    with pytest.raises(JettagError, match=r"a\.csv: has units in line 2"):
        read_values(tmp_path / "a.csv", "label")


def test_open_tables_with_error_in_caller_propagates_it():
    with pytest.raises(ZeroDivisionError), Source(OBJECTS_FILE).open_tables():
        _ = 1 / 0


def test_file_cache_parses_root_file_once_until_it_changes(tmp_path):
    def write_events(values):
        with uproot.recreate(path) as file:
            file.mktree("events", {"x": np.int64}).extend({"x": np.array(values)})

    def get_table():
        with source.open_tables() as tables:
            return tables["events"]

    path = tmp_path / "events.root"
    source = Source(path).with_file_cache()
    write_events([1, 2])
    assert get_table() is get_table()
    assert read_values(source, "x") == [1, 2]
    with source.open_tables() as tables:  # two readers at once share no stream
        assert get_table() is not tables["events"]
        assert next(tables["events"].iter_blocks(["x"], 2))["x"].tolist() == [1, 2]
    write_events([3, 4])
    assert read_values(source, "x") == [3, 4]
    assert read_values(pickle.loads(pickle.dumps(source)), "x") == [3, 4]
    assert gc.isenabled()
