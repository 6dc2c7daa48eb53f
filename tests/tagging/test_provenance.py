"""The record of a model's training jets, and cross-validation."""

import json
from dataclasses import replace

import awkward as ak
import numpy as np
import pytest

import jettag
from jettag import JettagError
from jettag.data.identity import hash_leading_momenta, is_among
from jettag.data.jets import Jets
from jettag.evaluation.output import evaluate_scores
from jettag.inference import provenance
from jettag.inference.model_card import FoldAssignment
from jettag.inference.provenance import HASH_RANGE, JetSketch, estimate_multiplicities
from jettag.storage.migrations import FORMAT_VERSION
from tests.tagging.runs import train_until_step

CONFIG = "top-reln-plus-tiny"
SMALL = {"model.width": 8, "model.blocks": 1, "train.epochs": 1, "train.batch_size": 32}
FIRST_EVENT = 2**60 + 1


@pytest.fixture(scope="module")
def jets():
    return jettag.read_jets("demo:train")


def write_jets(path, jets, *, polar=False, **columns):
    energy, px, py, pz = jets.p4.astype(np.float64).T
    pt = np.hypot(px, py)
    components = {"energy": energy, "px": px, "py": py, "pz": pz}
    if polar:
        components = {"pt": pt, "eta": np.arcsinh(pz / pt), "phi": np.arctan2(py, px)}
    for name, values in components.items():
        columns[f"part_{name}"] = ak.unflatten(values.astype(np.float32), jets.counts)
    ak.to_parquet(ak.Array(columns | {"label": jets.labels}), path, extensionarray=False)
    return str(path)


@pytest.fixture(scope="module")
def base(jets, tmp_path_factory):
    """A run that trained on exactly the first 200 jets."""
    run = tmp_path_factory.mktemp("base")
    jettag.train(CONFIG, SMALL | {"data.train": jets[:200], "data.val": jets[200:260]}, out=run)
    return str(run)


@pytest.fixture(scope="module")
def folds(jets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("folds")
    path = write_jets(directory / "jets.parquet", jets[:200], event=FIRST_EVENT + np.arange(200))
    jettag.train(CONFIG, SMALL | {"data.train": path, "data.folds": 2}, out=directory / "run")
    return directory / "run", path


def test_hash_leading_momenta_of_rounded_copies_matches_only_the_original(jets, tmp_path):
    hashes = hash_leading_momenta(jets)
    assert len(np.unique(hashes[:, 0])) == len(jets)
    noise = np.random.default_rng(0).uniform(1 - 1e-6, 1 + 1e-6, jets.p4.shape)
    copies = [
        jettag.read_jets(write_jets(tmp_path / "polar.parquet", jets, polar=True), cuts=["part_pt > 1"]),
        replace(jets, p4=jets.p4 * noise),
        Jets(jets.p4[::-1], jets.offsets[-1] - jets.offsets[::-1])[::-1],
    ]
    for copy in copies:
        assert (hash_leading_momenta(copy) == hashes[:, :1]).any(1).all()
    assert (hash_leading_momenta(copies[1])[:, 0] != hashes[:, 0]).any()
    assert not is_among(hash_leading_momenta(jettag.read_jets("demo:test")), np.sort(hashes[:, 0])).any()


def test_jet_sketch_of_many_jets_has_bounded_size_and_estimates_overlap():
    hashes = np.random.default_rng(0).integers(HASH_RANGE, size=(3_000_000, 2), dtype=np.uint64)
    first = JetSketch.from_hashes(hashes[:1_000_000, 0])
    sketch = JetSketch.from_hashes(hashes[500_000:2_000_000, 0], [first])
    assert len(sketch.model_dump_json()) < 800_000
    assert estimate_multiplicities([sketch], hashes[:100_000], None).sum() == pytest.approx(1e5, rel=0.05)
    assert not estimate_multiplicities([sketch], hashes[-100_000:], None).any()


def test_evaluate_on_training_jets_counts_them(base, jets, tmp_path, caplog):
    path = write_jets(tmp_path / "jets.parquet", jets[150:300], polar=True)
    metrics = jettag.evaluate(base, path)
    assert (metrics.jets, metrics["trained_on"]) == (150, 50)
    assert "biased" in str(metrics)
    assert "biased" not in str(jettag.evaluate(base, jets[200:300]))
    assert jettag.predict(base, path, out=tmp_path / "scores.csv").trained_on == 50
    jettag.load(base).scores(path)
    jettag.vary(base, path, variations=[{"scale": 0.01}])
    assert caplog.text.count("trained on 50 of these jets") == 2


@pytest.mark.parametrize("key", ["start_from", "distil.teacher"])
def test_train_with_ancestor_excludes_its_jets_from_test_metrics(base, jets, key, tmp_path):
    data = {"data.train": jets[400:500], "data.val": jets[190:250], "data.test": jets[160:300]}
    overrides = SMALL | data | {key: base}
    if key == "start_from":
        overrides = {name: value for name, value in overrides.items() if not name.startswith("model.")}
    config = "fine-tune" if key == "start_from" else CONFIG
    metrics = jettag.train(config, overrides, out=tmp_path / "run")
    assert (metrics["jets"], metrics["excluded_as_trained_on"]) == (100, 40)
    assert metrics["loss"] == pytest.approx(jettag.evaluate(tmp_path / "run", jets[200:300]).loss, abs=1e-6)
    assert metrics["validation"]["trained_on"] == 10
    with pytest.raises(JettagError, match="200 of its 250 jets were used to train"):
        jettag.train(config, overrides | {"data.test": jets[:250]}, out=tmp_path / "refused")

    jettag.ensemble(base, tmp_path / "run", out=tmp_path / "ensemble.safetensors")
    assert jettag.evaluate(tmp_path / "ensemble.safetensors", jets[:600])["trained_on"] == 300


def test_train_with_sampled_ancestor_record_refuses_overlapping_test_jets(jets, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "SKETCH_CAPACITY", 64)
    jettag.train(CONFIG, SMALL | {"data.train": jets[:300]}, out=tmp_path / "base")
    overrides = {
        "start_from": str(tmp_path / "base"),
        "data.train": jets[600:900],
        "data.test": jets[200:600],
    }
    with pytest.raises(JettagError, match=r"about \d+ of its 400 jets"):
        jettag.train("fine-tune", overrides, out=tmp_path / "run")


def test_train_drops_polar_copies_of_test_jets(jets, tmp_path):
    test_path = write_jets(tmp_path / "test.parquet", jets[:80], polar=True)
    data = {"data.train": jets[:200], "data.val": jets[200:260], "data.test": test_path}
    assert jettag.train(CONFIG, SMALL | data, out=tmp_path / "run")["shared_jets"] == {"train and test": 80}


def test_folds_with_huge_event_numbers_score_each_jet_with_its_held_out_member(folds):
    run, path = folds
    member_logits = [jettag.load(run / f"fold-{fold}").logits(path) for fold in range(2)]
    expected = np.choose((FIRST_EVENT + np.arange(200)) % 2, member_logits)
    np.testing.assert_allclose(jettag.load(run).logits(path), expected, atol=1e-5)
    assert jettag.evaluate(run, path)["trained_on"] == 0
    assert 80 <= jettag.evaluate(run / "fold-0", path)["trained_on"] <= 100


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "has no event numbers"),
        ({"event": (FIRST_EVENT + np.arange(200)).astype(float)}, "not exact integers"),
        ({"event": np.arange(200)}, "other event numbers"),
    ],
)
def test_folds_without_original_event_numbers_raise(folds, jets, columns, message, tmp_path):
    with pytest.raises(JettagError, match=message):
        jettag.load(folds[0]).logits(write_jets(tmp_path / "skim.parquet", jets[:200], **columns))


def test_folds_of_earlier_release_with_rounded_event_numbers_raise(folds, jets, tmp_path):
    tagger = jettag.load(folds[0])
    update = {"training_jets": (), "folding": FoldAssignment(event="uid", folds=2)}
    tagger.card = tagger.card.model_copy(update=update)
    assert np.isfinite(tagger.logits(write_jets(tmp_path / "a.parquet", jets[:20], uid=np.arange(20)))).all()
    with pytest.raises(JettagError, match="Train the model again"):
        tagger.logits(write_jets(tmp_path / "b.parquet", jets[:20], uid=FIRST_EVENT + np.arange(20)))


def test_train_with_folds_as_teacher_inherits_all_their_jets(folds, jets, tmp_path):
    run, path = folds
    other_path = write_jets(tmp_path / "other.parquet", jets[200:300], event=np.arange(100))
    jettag.train(CONFIG, SMALL | {"data.train": other_path, "distil.teacher": str(run)}, out=tmp_path / "run")
    assert jettag.evaluate(tmp_path / "run", path)["trained_on"] == 180


def test_train_folds_stopped_in_first_fold_records_format_version(folds, tmp_path):
    overrides = SMALL | {"data.train": folds[1], "data.folds": 2}
    train_until_step(1, CONFIG, overrides, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == FORMAT_VERSION
    with pytest.raises(JettagError, match=r"data\.folds: 2 -> 3"):
        jettag.train(CONFIG, overrides | {"data.folds": 3}, out=tmp_path)
    jettag.train(tmp_path / "run.json", out=tmp_path)
    np.testing.assert_array_equal(*(jettag.load(run).logits(folds[1]) for run in (tmp_path, folds[0])))


@pytest.mark.parametrize("suffix", [".parquet", ".root", ".h5", ".csv"])
def test_evaluate_scores_of_training_jets_counts_them(base, jets, suffix, tmp_path):
    jettag.predict(base, jets[170:230], out=tmp_path / f"scores{suffix}")
    assert evaluate_scores(tmp_path / f"scores{suffix}")["trained_on"] == 30


def test_train_resume_with_one_changed_stored_value_raises(jets, tmp_path):
    weights = np.where(jets.labels[:100] == 1, 1e-4, 1e3)
    overrides = SMALL | {"data.train": write_jets(tmp_path / "jets.parquet", jets[:100], weight=weights)}
    metrics = jettag.train(CONFIG, overrides, out=tmp_path / "run")
    write_jets(tmp_path / "jets.parquet", jets[:100], weight=weights, unused=weights)
    assert jettag.train(CONFIG, overrides, out=tmp_path / "run") == metrics
    weights[weights.argmin()] *= 1.001
    write_jets(tmp_path / "jets.parquet", jets[:100], weight=weights)
    with pytest.raises(JettagError, match=r"columns\.train\.weight"):
        jettag.train(CONFIG, overrides, out=tmp_path / "run")
