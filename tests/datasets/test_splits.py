"""Disjoint splits, class weights and k-fold cross-validation."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import jettag
from jettag import JettagError
from jettag.inference.model_card import read_tagger
from jettag.inference.tagger import Tagger
from tests.reading import samples
from tests.reading.samples import load_sample_jets
from tests.tagging.runs import TINY_OVERRIDES, build_task


def write_jets(path, jets, **columns):
    return samples.write_parquet(path, samples.build_weaver_columns(jets) | {"label": jets.labels} | columns)


def read_masses(split):
    return set(split.read_array("mass").tolist())


def test_splits_overlapping_files_keep_validation_out_of_training(tmp_path):
    first, _ = (
        write_jets(tmp_path / f"{index}.parquet", load_sample_jets(200)[index::2]) for index in range(2)
    )
    splits = build_task(train=[first, tmp_path / "*.parquet"]).splits
    assert len(splits.train.rows) + len(splits.val.rows) == 200
    shutil.copy(first, tmp_path / "copy.parquet")
    splits = build_task(train=tmp_path / "*.parquet").splits
    assert not read_masses(splits.train) & read_masses(splits.val)


def test_splits_duplicate_jets_are_dropped_from_training(tmp_path):
    jets = load_sample_jets(200)
    float64_jets = replace(jets[170:], p4=jets[170:].p4.astype(np.float64))
    files = {
        "val": write_jets(tmp_path / "a.parquet", jets[:40]),
        "test": samples.write_lorentznet(tmp_path / "b.h5", float64_jets),
    }
    task = build_task(train=write_jets(tmp_path / "all.parquet", jets), **files)
    assert task.splits.train.rows.tolist() == list(range(40, 170))
    task.model.eval()
    assert task.build_report()["shared_jets"] == {"train and val": 40, "train and test": 30}


def test_splits_test_file_copied_from_training_raises(tmp_path):
    train = write_jets(tmp_path / "a.parquet", load_sample_jets(100))
    with pytest.raises(JettagError, match=r"only 0 of its 90 jets are not in data\.test"):
        build_task(train=train, test=shutil.copy(train, tmp_path / "b.parquet"))


def test_splits_by_event_keep_events_whole(tmp_path):
    events = np.arange(300) // 3
    splits = build_task(train=write_jets(tmp_path / "a.parquet", load_sample_jets(300), event=events)).splits
    assert len(splits.val.rows) == 30
    assert not set(events[splits.train.rows]) & set(events[splits.val.rows])
    with pytest.raises(JettagError, match="too few different values"):
        build_task(train=write_jets(tmp_path / "b.parquet", load_sample_jets(300), event=0 * events))


def test_splits_per_split_cuts_partition_one_file(tmp_path):
    path = write_jets(tmp_path / "a.parquet", load_sample_jets(200), event=np.arange(200))
    cuts = {
        f"{split}_cuts": f"event % 5 {rule}"
        for split, rule in (("train", "> 1"), ("val", "== 1"), ("test", "== 0"))
    }
    splits = build_task(train=path, val=path, test=path, cuts="event < 100", **cuts).splits
    assert [len(dataset) for dataset in splits.datasets.values()] == [60, 20, 20]
    assert not splits.duplicate_counts


def test_splits_class_shares_counts_normalises_each_class(tmp_path):
    jets = load_sample_jets(200)
    weights = np.where(jets.labels, 1e-4, 1) * np.linspace(1, 3, 200)
    path = write_jets(tmp_path / "a.parquet", jets, weight=weights)
    for name in ("train", "val"):
        split = getattr(build_task(train=path).splits, name)
        labels = jets.labels[split.rows]
        loss_weights = split.weights
        np.testing.assert_allclose(np.bincount(labels, loss_weights), np.bincount(labels))
        assert np.ptp((loss_weights / weights[split.rows])[labels == 1]) < 1e-6
    np.testing.assert_allclose(
        build_task(train=path, class_shares="weights").splits.train.dataset_weights, weights
    )


def test_folds_each_jet_is_scored_by_model_that_excluded_it(tmp_path):
    jets = load_sample_jets(240)
    events = 2**40 + np.arange(240) // 2
    path = write_jets(tmp_path / "a.parquet", jets, number=events)
    overrides = TINY_OVERRIDES | {
        "data.train": path,
        "data.folds": 3,
        "preprocessing.features": {"part_pt": {}},
    }
    with pytest.raises(JettagError, match=r"data\.event=COLUMN"):
        jettag.train("top-reln", overrides, out=tmp_path / "refused")
    metrics = jettag.train("top-reln", overrides | {"data.event": "number"}, out=tmp_path / "run")
    members = [read_tagger(tmp_path / "run" / f"fold-{fold}") for fold in range(3)]
    member_logits = np.stack([Tagger(member.network.eval(), member.card).logits(path) for member in members])
    assert np.abs(member_logits[0] - member_logits[1]).min() > 1e-5
    np.testing.assert_allclose(
        jettag.load(tmp_path / "run").logits(path), member_logits[events % 3, np.arange(240)], atol=1e-6
    )
    splits = build_task(train=path, folds=3, fold=1, event="number").splits
    assert set(events[np.r_[splits.train.rows, splits.val.rows]] % 3) == {0, 2}
    assert jettag.train("top-reln", overrides | {"data.event": "number"}, out=tmp_path / "run") == metrics


def test_splits_by_jet_ignore_events(tmp_path):
    events = np.arange(300) // 3
    path = write_jets(tmp_path / "a.parquet", load_sample_jets(300), event=events)
    splits = build_task(train=path, split_by="jet").splits
    assert set(events[splits.train.rows]) & set(events[splits.val.rows])


def test_splits_without_drop_duplicates_keep_all_training_jets(tmp_path):
    path = write_jets(tmp_path / "a.parquet", load_sample_jets(100))
    assert len(build_task(train=path, val=path, drop_duplicates=False).splits.train.rows) == 100


@pytest.mark.parametrize(("prefer_stored", "expected"), [(False, 100), (True, 60)])
def test_splits_prefer_stored_cuts_on_file_column(tmp_path, prefer_stored, expected):
    path = write_jets(tmp_path / "a.parquet", load_sample_jets(100), jet_energy=np.arange(100.0))
    splits = build_task(train=path, cuts="jet_energy >= 40", prefer_stored=prefer_stored).splits
    assert len(splits.datasets["train"]) == expected
