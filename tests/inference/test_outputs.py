"""Outputs other than the score, and scoring from custom loops, threads and other processes."""

import multiprocessing
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import torch
import uproot

import jettag
from jettag import JettagError
from jettag.data.classes import JETCLASS_CLASSES
from jettag.inference import engine
from jettag.models.custom import CustomNetworkConfig, load_builders
from jettag.models.lorentznet import LorentzNetConfig
from tests.reading import samples
from tests.reading.samples import load_sample_jets, write_layout
from tests.tagging.untrained import build_untrained_tagger

CUSTOM_NETWORK_SOURCE = """
import torch
class Network(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.last = torch.nn.Linear(4, outputs)
    def forward(self, batch):
        return self.last(torch.zeros(batch.num_graphs, 4).index_add(0, batch.batch, batch.p4 / 500))
"""


@pytest.fixture
def three_threads(monkeypatch):
    """Run on three threads, with a pair budget that gives several batches."""
    monkeypatch.setitem(engine.PAIR_BUDGETS, ("cpu", True), 9000)
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(original_count)


def test_predict_with_targets_writes_all_outputs(tmp_path, three_threads):
    targets = {"mass": {"value": "jet_mass", "center": 100, "scale": 50}}
    tagger = build_untrained_tagger(targets=targets, constituent_targets={"charged": "part_charge != 0"})
    jets = load_sample_jets()
    path = samples.write_weaver(tmp_path / "in.parquet", jets)
    jettag.predict(tagger, path, out=tmp_path / "a.parquet", embedding=True, chunk_size=10)
    rows = ak.from_parquet(tmp_path / "a.parquet")
    for index in (0, 7, 22):
        with torch.no_grad():
            expected = tagger.card.run_network(
                tagger.network, tagger.card.build_batch(jets[index]), embedding=True
            )
        for name in ("pred_mass", "pred_mass_sigma", "embedding"):
            np.testing.assert_allclose(rows[name][index], expected[name][0], atol=1e-3)
        charged = expected["constituent_charged"].softmax(1)[:, 1]
        np.testing.assert_allclose(rows.constituent_charged_1[index], charged, atol=1e-5)
    assert list(tagger.outputs(jets[:0], embedding=True)) == rows.fields[:-1]
    scores = tagger.scores(path)
    np.testing.assert_allclose(scores.targets["mass"].truth, jets.kinematics()["jet_mass"], rtol=1e-6)
    assert len(scores.constituents["charged"]) == len(jets.p4)


def test_tagger_without_classes_evaluates_unlabelled_jets():
    tagger = build_untrained_tagger(classes=(), targets={"mass": "jet_mass"})
    jets = replace(load_sample_jets(), labels=None)
    assert {"bias", "resolution", "coverage"} <= set(jettag.evaluate(tagger, jets)["targets"]["mass"])
    assert list(tagger.outputs(jets)) == ["pred_mass", "pred_mass_sigma"]
    with pytest.raises(JettagError, match="Call `outputs`"):
        tagger.score(jets)


def test_scores_of_ten_classes_on_two_class_file_are_narrowed():
    tagger = build_untrained_tagger(classes=JETCLASS_CLASSES)
    scores = tagger.scores("demo:val")
    logits = tagger.logits("demo:val")
    assert scores.classes == ("QCD", "Tbqq")
    np.testing.assert_allclose(scores.logits, logits[:, 8] - logits[:, 0], atol=1e-6)


def test_predict_with_cuts_drops_rows_except_in_friend_tree(tmp_path):
    tagger = build_untrained_tagger()
    jets = load_sample_jets()
    path = write_layout(tmp_path, "weaver.parquet", jets)
    passing = jets.counts > 40
    for name in ("a.csv", "a.root"):
        cutflow = jettag.predict(
            tagger, path, out=tmp_path / name, cuts=["jet_nparticles > 40"], chunk_size=5
        )
        assert 0 < cutflow.cut == (~passing).sum()
    rows = pd.read_csv(tmp_path / "a.csv")
    logits = tagger.logits(jets)
    assert rows.entry.tolist() == np.flatnonzero(passing).tolist()
    np.testing.assert_allclose(rows.logit, logits[passing], atol=1e-5)
    with uproot.open(tmp_path / "a.root") as file:
        np.testing.assert_allclose(file["scores/logit"].array(), np.where(passing, logits, np.nan), atol=1e-5)


def test_score_outside_pt_range_warns_with_count():
    tagger = build_untrained_tagger(pt_range=(500, 700))
    momenta = load_sample_jets().padded()
    with warnings.catch_warnings(action="error"):
        tagger.score(momenta)
    momenta[:3] *= 2
    with pytest.warns(
        UserWarning, match="3 of 23 jets lie outside the model's pT range of 500 to 700"
    ) as caught:
        tagger.score(momenta)
    assert caught[0].filename == __file__


def test_tagger_after_custom_training_scores_in_eval_mode(tmp_path):
    tagger = build_untrained_tagger(LorentzNetConfig(width=8, blocks=1))
    jets = load_sample_jets()
    before = tagger.logits(jets)
    checksum = tagger.checksum
    tagger.network.train()
    tagger.network(tagger.card.build_batch(jets))[:, 1].sum().backward()
    torch.optim.SGD(tagger.network.parameters(), 0.1).step()
    after = tagger.logits(jets)
    assert tagger.network.training
    assert np.abs(after - before).min() > 0.01
    tagger.save(tmp_path / "saved.safetensors")
    loaded = jettag.load(tmp_path / "saved.safetensors")
    np.testing.assert_array_equal(loaded.logits(jets), after)
    assert loaded.checksum == tagger.checksum != checksum
    with pytest.raises(JettagError, match="exists already"):
        tagger.save(tmp_path / "saved.safetensors")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_logits_in_concurrent_workers_match_serial_result(three_threads):
    tagger = build_untrained_tagger()
    jets = load_sample_jets()
    expected = tagger.logits(jets)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(tagger.logits, [jets] * 8))
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    with multiprocessing.get_context("fork").Pool(2, torch.set_num_threads, [3]) as pool:
        actual += pool.map_async(tagger.logits, [jets] * 2).get(60)
    np.testing.assert_allclose(actual, [expected] * 10, atol=1e-5)


def test_pickle_of_custom_network_loads_without_its_module(tmp_path, monkeypatch):
    (code := tmp_path / "net.py").write_text(CUSTOM_NETWORK_SOURCE)
    untrained = build_untrained_tagger(CustomNetworkConfig(), builders=load_builders(code))
    untrained.save(tmp_path / "custom.safetensors")
    tagger = jettag.load(tmp_path / "custom.safetensors", network=code)
    pickled = pickle.dumps(tagger)
    monkeypatch.delitem(sys.modules, type(tagger.network.module).__module__)
    np.testing.assert_array_equal(
        pickle.loads(pickled).logits(load_sample_jets()), tagger.logits(load_sample_jets())
    )


def test_predict_with_clustering_keeps_identifying_columns(tmp_path, run_command):
    jets = load_sample_jets(6)
    build_untrained_tagger(observers=["run", "missing"]).save(model := tmp_path / "model.safetensors")
    mirrored = jets.p4 * [1, -1, -1, -1]
    fields = zip(("energy", "px", "py", "pz"), jets.p4.T, mirrored.T, strict=True)
    events = {
        f"part_{name}": ak.concatenate(
            [samples.to_jagged(jets, values), samples.to_jagged(jets, mirrored_values)], axis=1
        )
        for name, values, mirrored_values in fields
    }
    path = samples.write_parquet(tmp_path / "events.parquet", events | {"run": np.arange(6) + 70})
    pytest.importorskip("fastjet")
    options = "--cluster", "antikt:1.2", "--min-pt", 400, "--out", tmp_path / "a.csv"
    assert run_command("predict", model, path, *options)[0] == 0
    rows = pd.read_csv(tmp_path / "a.csv")
    assert {"jet_event", "jet_eta", "jet_phi", "jet_mass"} <= set(rows)
    assert rows.run.tolist() == np.repeat(np.arange(6) + 70, 2).tolist()
    np.testing.assert_allclose(rows.jet_pt, jets.kinematics()["jet_pt"].repeat(2), rtol=1e-4)
