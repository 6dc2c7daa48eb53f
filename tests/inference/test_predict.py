import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pytest
import uproot

import jettag
from jettag import JettagError
from jettag.evaluation import read_scores
from tests.reading import samples
from tests.reading.samples import load_sample_jets, write_layout
from tests.training import jobs

SUFFIXES = [".root", ".parquet", ".h5", ".csv"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return samples.get_trained_model(tmp_path_factory)


def read_score_file(path):
    if path.suffix == ".root":
        with uproot.open(path) as file:
            assert file.classnames() == {"scores;1": "TTree"}
            return pd.DataFrame(file["scores"].arrays(library="np"))
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return pd.DataFrame(
                {
                    name: dataset.asstr()[:] if dataset.dtype == object else dataset[:]
                    for name, dataset in file.items()
                }
            )
    return pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)


@pytest.mark.parametrize("count", [0, 1, 23])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_predict_in_any_format_writes_one_row_per_jet(tmp_path, model, suffix, count):
    jets = load_sample_jets(count)
    output_path = tmp_path / f"scores{suffix}"
    event_numbers = np.arange(count) + 2**60
    columns = samples.build_weaver_columns(jets) | {"eventNumber": event_numbers, "weight": -np.ones(count)}
    paths = [samples.write_parquet(tmp_path / f"in{index}.parquet", columns) for index in range(2)]
    cutflow = jettag.predict(
        model, paths, out=output_path, keep=["eventNumber", "jet_nparticles"], chunk_size=7
    )
    rows = read_score_file(output_path)
    assert cutflow.jets == len(rows) == 2 * count
    assert list(rows) == ["score", "logit", "label", "weight", "eventNumber", "jet_nparticles"]
    assert rows.eventNumber.tolist() == 2 * event_numbers.tolist()
    assert rows.label.tolist() == 2 * jets.labels.tolist()
    assert rows.jet_nparticles.tolist() == 2 * jets.counts.tolist()
    assert rows.logit.tolist() == pytest.approx(2 * jettag.load(model).logits(jets).tolist(), abs=1e-5)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_scores_of_output_matches_evaluate(tmp_path, model, suffix):
    momenta = load_sample_jets(60).padded()
    momenta[5] = 0
    path = samples.write_h5(tmp_path / "in.h5", Pmu=momenta, is_signal=load_sample_jets(60).labels)
    assert "1 unusable (empty or not finite; the first at index 5)" in str(
        jettag.predict(model, path, out=tmp_path / f"a{suffix}")
    )
    stored = read_scores(tmp_path / f"a{suffix}").metrics()
    direct = jettag.evaluate(model, path)
    assert (stored.unusable, stored.loss, stored.auc) == (1, direct.loss, direct.auc)


def test_predict_on_events_preserves_event_structure(tmp_path, model):
    path = write_layout(tmp_path, "pfnano.root", load_sample_jets())
    jets_per_event = samples.make_event_sizes(23)
    for name in ("a.root", "a.parquet"):
        jettag.predict(model, path, out=tmp_path / name, keep=["event", "FatJet_pt"], chunk_size=16)
    with uproot.open(tmp_path / "a.root") as file, uproot.open(path) as source:
        friend = file["scores"].arrays()
        events = source["Events"].arrays(["event", "FatJet_pt"])
    assert ak.num(friend.score).tolist() == jets_per_event.tolist()
    assert friend[["event", "FatJet_pt"]].tolist() == events.tolist()
    rows = read_score_file(tmp_path / "a.parquet")
    assert [friend.score[entry, jet] for entry, jet in zip(rows.entry, rows.jet, strict=True)] == list(
        rows.score
    )
    assert list(rows.event) == list(events.event[rows.entry.to_numpy()])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_predict_with_kept_columns_escapes_conflicts(tmp_path, model, suffix):
    extra = {"note": ["=1+1", 'a,"b"'], "score": [7.0, 8.0]}
    jettag.predict(
        model,
        samples.build_weaver_columns(load_sample_jets(2)) | extra,
        out=tmp_path / f"a{suffix}",
        keep=list(extra),
    )
    rows = read_score_file(tmp_path / f"a{suffix}")
    assert list(rows.note) == ["'" * (suffix == ".csv") + "=1+1", 'a,"b"']
    assert list(rows.input_score) == [7, 8]
    assert rows.score.max() < 1


def test_predict_onto_existing_file_requires_overwrite(tmp_path, model):
    path = write_layout(tmp_path, "weaver.parquet", load_sample_jets())
    output_path = tmp_path / "scores.csv"
    before = path.read_bytes()
    (tmp_path / "link.parquet").symlink_to(path)
    for name in ("weaver.parquet", "link.parquet"):
        with pytest.raises(JettagError, match="is an input"):
            jettag.predict(model, path, out=tmp_path / name, overwrite=True)
    for protected_path in (path, model / "run.json", model / "metrics.json"):
        with pytest.raises(JettagError, match=r"is an input|belongs to the training run"):
            jettag.evaluate(model, path, json=protected_path)
    assert path.read_bytes() == before
    output_path.write_text("earlier")
    with pytest.raises(JettagError, match="overwrite=True"):
        jettag.predict(model, path, out=output_path)
    assert output_path.read_text() == "earlier"
    jettag.predict(model, path, out=output_path, overwrite=True)
    assert len(read_score_file(output_path)) == 23


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_predict_with_late_read_error_leaves_no_output(tmp_path, model, suffix):
    valid_path = write_layout(tmp_path, "lorentznet.h5", load_sample_jets())
    damaged_path = write_layout(tmp_path, "table.h5", load_sample_jets(200))
    with h5py.File(damaged_path) as file:
        last_chunk = file["table/table"].id.get_chunk_info(file["table/table"].id.get_num_chunks() - 1)
    with damaged_path.open("r+b") as stream:
        stream.seek(last_chunk.byte_offset + 16)
        stream.write(b"\xff" * 500)
    with pytest.raises(JettagError, match=r"table\.h5: is truncated or damaged"):
        jettag.predict(
            model, [valid_path, damaged_path, valid_path], out=tmp_path / f"a{suffix}", chunk_size=50
        )
    assert set(tmp_path.iterdir()) == {valid_path, damaged_path}


def test_predict_on_three_ranks_scores_each_jet_once(tmp_path, model):
    paths = [
        samples.write_weaver(tmp_path / f"{count}.parquet", load_sample_jets(count)) for count in (101, 2)
    ]
    command = "predict", model, *paths, "--out", tmp_path / "a.csv", "--device", "cpu"
    assert jobs.run_job(*command, ranks=3) == [0, 0, 0]
    np.testing.assert_allclose(
        read_score_file(tmp_path / "a.csv").logit, jettag.load(model).logits(paths), atol=1e-5
    )
