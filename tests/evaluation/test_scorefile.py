"""The reading of score files in every format and convention."""

from dataclasses import replace

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pytest
import uproot
from scipy.special import expit, softmax

import jettag
from jettag import JettagError
from jettag.evaluation import Regressed, Scores, classification_metrics, read_scores

VALID_CSV = "label,score\n1,0.9\n0,0.25\n1,0.4\n0,0.5\n"


def read_csv_text(tmp_path, text, name="scores.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_scores(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_CSV,
        VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace(",", ";"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", ", "),
        VALID_CSV.upper(),
        VALID_CSV + "\n,\n  \n",
        "# " + VALID_CSV,
        "Scores of May, by label\n\n" + VALID_CSV,
        VALID_CSV.replace("1,", "True,").replace("0,", "False,"),
        VALID_CSV.replace("1,", "signal,").replace("0,", "background,"),
        VALID_CSV.replace("1,", "1.0,").replace("0.25", "2.5E-1"),
        ',"score","label"\n0,"0.9","1"\n1,"0.25","0"\n2,"0.4","1"\n3,"0.5","0"',
    ],
)
def test_read_scores_accepts_csv_dialects(tmp_path, text):
    scores = read_csv_text(tmp_path, text)
    assert scores.labels.tolist() == [1, 0, 1, 0]
    assert expit(scores.logits) == pytest.approx([0.9, 0.25, 0.4, 0.5])


def write_hdf5(path, columns):
    with h5py.File(path, "w", track_order=True) as file:
        file.update(columns)


def write_tree(path, columns):
    with uproot.recreate(path) as file:
        file.mktree("scores", columns)


def write_rntuple(path, columns):
    with uproot.recreate(path) as file:
        file.mkrntuple("scores", ak.Array(columns))


WRITERS = [
    (".parquet", lambda path, columns: pd.DataFrame(columns).to_parquet(path)),
    (".csv", lambda path, columns: pd.DataFrame(columns).to_csv(path)),
    (".h5", write_hdf5),
    (".root", write_tree),
    (".root", write_rntuple),
]


@pytest.mark.parametrize(("suffix", "write"), WRITERS)
def test_read_scores_keeps_classes_weights_and_kinematics_in_every_format(tmp_path, suffix, write):
    rng = np.random.default_rng(0)
    classes = ["QCD", "top", "Hbb"]
    labels = np.arange(90) % 3
    logits = rng.normal(size=(90, 3))
    weights = rng.normal(1, 0.6, 90)
    columns = {
        f"score_{name}": values for name, values in zip(classes, softmax(logits, 1).T.copy(), strict=True)
    }
    write(
        path := tmp_path / f"s{suffix}", columns | {"label": labels, "weight": weights, "jet_pt": weights + 9}
    )
    scores = read_scores(path)
    expected = classification_metrics(labels, logits, weights, classes)
    assert scores.classes == tuple(classes)
    assert scores.columns["pt"] == pytest.approx(weights + 9)
    assert scores.metrics().loss == pytest.approx(expected.loss)
    assert scores.metrics().per_class["Hbb"].auc == pytest.approx(expected.per_class["Hbb"].auc)


def test_read_scores_columns_sorted_by_writer_raises(tmp_path):
    labels = np.arange(90) % 3
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file.update(
            {f"score_{name}": labels == index for index, name in enumerate(["QCD", "Top", "Hbb"])},
            label=labels,
        )
    with pytest.raises(JettagError, match="labels seem to index QCD, Top, Hbb"):
        read_scores(tmp_path / "s.h5")


def test_read_scores_broadcasts_event_weight_to_jets(tmp_path):
    jets = {"label": ak.Array([[1, 0], [], [0]]), "logit": ak.Array([[2.0, 1.0], [], [3.0]])}
    write_tree(tmp_path / "s.root", jets | {"weight": np.array([2.0, 5.0, 1.0])})
    scores = read_scores(tmp_path / "s.root")
    assert (scores.logits.tolist(), scores.weights.tolist()) == ([2, 1, 3], [2, 2, 1])


def test_read_scores_ignores_per_particle_columns(tmp_path):
    jets = {"label": np.array([1, 0]), "score": np.array([0.9, 0.2]), "fjet_m": np.array([173e3, 80e3])}
    write_tree(tmp_path / "s.root", jets | {"pt": ak.Array([[5.0, 4.0, 3.0], [2.0]])})
    write_hdf5(tmp_path / "s.h5", jets | {"pt": np.ones((2, 3))})
    for scores in (read_scores(tmp_path / "s.root"), read_scores(tmp_path / "s.h5")):
        assert len(scores) == 2
        assert list(scores.columns) == ["mass"]
        assert scores.columns["mass"].tolist() == [173, 80]


def test_read_scores_prefers_logit_to_saturated_score(tmp_path):
    assert read_csv_text(tmp_path, "label,score,logit\n0,1,40\n1,1,50\n").metrics().auc == 1


def test_read_scores_outside_unit_interval_are_not_probabilistic(tmp_path):
    actual = read_csv_text(tmp_path, "label,score\n0,-0.4\n1,0.7\n0,0.1\n").metrics()
    assert (actual.loss, actual.accuracy, actual.auc, actual.rejection["0.5"].threshold) == (
        None,
        None,
        1,
        0.7,
    )


def test_read_scores_missing_score_is_unusable(tmp_path):
    assert read_csv_text(tmp_path, VALID_CSV + "1,\n0,nan\n").metrics().unusable == 2


def test_read_scores_excludes_and_counts_jets_in_no_class(tmp_path):
    actual = read_csv_text(tmp_path, VALID_CSV + "-1,0.3\n1,\n").metrics()
    assert (actual.jets, actual["in_no_class"], actual.first_unusable, actual.auc) == (5, 1, 5, 0.75)
    with pytest.raises(JettagError, match="label at index 1 is -1"):
        read_csv_text(tmp_path, VALID_CSV.replace("0,", "-1,"))


@pytest.mark.parametrize("label_encoding", ["one-hot", "by column", "1 is signal", "by name"])
def test_read_scores_signal_column_first_needs_named_labels(tmp_path, label_encoding):
    is_top = np.arange(2000) % 2
    top_score = expit(np.random.default_rng(0).normal(size=2000) * (1 + is_top) + 3 * is_top)
    labels = {
        "one-hot": {"top": is_top, "QCD": 1 - is_top},
        "by column": {"label": 1 - is_top},
        "1 is signal": {"label": is_top},
        "by name": {"label": np.array(["QCD", "top"])[is_top]},
    }[label_encoding]
    pd.DataFrame({"score_top": top_score, "score_QCD": 1 - top_score} | labels).to_parquet(
        tmp_path / "s.parquet"
    )
    if label_encoding in ("by column", "1 is signal"):
        with pytest.raises(JettagError, match="the label 1 could mean either class"):
            read_scores(tmp_path / "s.parquet")
        return
    scores = read_scores(tmp_path / "s.parquet")
    assert scores.classes == ("QCD", "top")
    assert scores.logits == pytest.approx(np.log(top_score / (1 - top_score)))
    assert scores.labels.tolist() == is_top.tolist()


def test_read_scores_round_trips_dataframe(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    scores = Scores(
        labels,
        rng.normal(size=(90, 3)) + np.eye(3)[labels],
        rng.exponential(size=90),
        ["QCD", "top", "Hbb"],
        {"pt": rng.uniform(500, 600, 90)},
        mistag=rng.random(90),
        targets={"M": Regressed(*rng.random((3, 90)))},
    )
    frame = scores.to_pandas()
    frame.to_hdf(tmp_path / "pandas.h5", key="scores")
    write_hdf5(tmp_path / "compound.h5", {"jets": frame.to_records(index=False)})
    for source in (frame, tmp_path / "pandas.h5", tmp_path / "compound.h5"):
        pd.testing.assert_frame_equal(read_scores(source).to_pandas(), frame)


def test_read_scores_concatenates_single_class_files(tmp_path):
    (tmp_path / "a.csv").write_text("score\n0.9\n0.4\n")
    (tmp_path / "b.csv").write_text("score\n0.5\n")
    scores = read_scores([f"top={tmp_path}/a.csv", f"qcd={tmp_path}/b.csv"])
    assert (scores.classes, scores.labels.tolist(), scores.roc().auc) == (("qcd", "top"), [1, 1, 0], 0.5)


def test_read_scores_accepts_one_hot_labels(tmp_path):
    scores = read_csv_text(
        tmp_path, "label_QCD,label_top,score_label_QCD,score_label_top\n0,1,.2,.8\n1,0,.6,.4\n"
    )
    assert (scores.labels.tolist(), expit(scores.logits)) == ([1, 0], pytest.approx([0.8, 0.4]))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.csv", "score\n0.5\n", "no column `label`"),
        ("s.csv", "label,output\n1,0.5\n", "no column `score`"),
        ("s.csv", "1,0.9\n0,0.2\n", "no header line"),
        ("s.csv", "", "is empty"),
        ("s.csv", VALID_CSV.encode("utf-16"), "UTF-8"),
        ("s.csv", VALID_CSV + "1,high\n", "'high' at index 4"),
        ("s.csv", VALID_CSV + ",0.3\n", "label at index 4"),
        ("s.csv", VALID_CSV + "1,0,3\n", "Expected 2 columns"),
        ("s.csv", "label,score,Score\n1,0,1\n", "two columns"),
        ("s.xlsx", VALID_CSV, "is not an HDF5"),
        *((f"s.{suffix}", "<html>Not found</html>", "is a web page") for suffix in ("h5", "root", "parquet")),
    ],
)
def test_read_scores_invalid_file_reports_cause(tmp_path, name, text, cause):
    with pytest.raises(JettagError, match=f"{name}: .*{cause}"):
        read_csv_text(tmp_path, text, name)


@pytest.mark.parametrize("suffix", ["root", "h5", "parquet", "csv"])
def test_read_scores_of_predict_output_matches_model(write_random_model, tmp_path, suffix):
    tagger = jettag.load(write_random_model(classes=("qcd", "top", "W")))
    jets = jettag.read_jets("demo:val")[:90]
    jets = replace(jets, labels=np.arange(90) % 3, weights=np.random.default_rng(0).normal(1, 0.7, 90))
    jettag.predict(tagger, jets, out=tmp_path / f"scores.{suffix}", keep=["jet_mass"])
    actual = read_scores(tmp_path / f"scores.{suffix}")
    expected = tagger.scores(jets)
    assert actual.columns["mass"] == pytest.approx(expected.columns["mass"], rel=1e-4)
    assert actual.metrics().loss == pytest.approx(expected.metrics().loss)
    assert actual.metrics().per_class["W"].auc == pytest.approx(expected.metrics().per_class["W"].auc)
