from dataclasses import replace

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import torch

import jettag
from jettag import JettagError
from jettag.data.graphs import to_graphs
from jettag.inference import engine
from tests.reading import samples
from tests.reading.samples import LAYOUT_WRITERS, load_sample_jets, write_layout


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return jettag.load(samples.get_trained_model(tmp_path_factory), device="cpu")


@pytest.fixture(scope="module")
def logits(tagger):
    """The expected logits of `load_sample_jets()`, computed by calling the network directly."""
    with torch.no_grad():
        logits = tagger.network(to_graphs(load_sample_jets())).diff().flatten().numpy()
    assert logits.std() > 0.5
    return logits


@pytest.mark.parametrize("name", LAYOUT_WRITERS)
def test_logits_in_every_layout_match_network(tmp_path, tagger, logits, name):
    np.testing.assert_allclose(
        tagger.logits(write_layout(tmp_path, name, load_sample_jets())), logits, atol=1e-3
    )


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_logits_at_any_chunk_size_match_network(tagger, logits, chunk_size, monkeypatch):
    monkeypatch.setitem(engine.PAIR_BUDGETS, ("cpu", True), 9000)
    np.testing.assert_allclose(tagger.logits(load_sample_jets(), chunk_size=chunk_size), logits, atol=1e-5)


@pytest.mark.parametrize("pairs", ["dense", "edges"])
def test_logits_with_unfused_backend_match_network(tagger, logits, pairs):
    np.testing.assert_allclose(
        jettag.load(tagger.name, pairs=pairs).logits(load_sample_jets()), logits, atol=1e-4
    )


def test_score_of_every_array_type_matches_network(tagger, logits):
    jets = load_sample_jets()
    records = ak.zip(
        {name: samples.to_jagged(jets, values) for name, values in samples.to_polar(jets).items()}
    )
    for array in (
        jets.padded(),
        torch.from_numpy(jets.padded(150)),
        samples.to_jagged(jets, jets.p4),
        samples.to_jagged(jets, jets.p4).tolist(),
        records,
        ak.pad_none(records, 200),
        ak.Array(samples.build_weaver_columns(jets)),
        samples.build_top_tagging_frame(jets),
        np.rec.fromarrays(jets.padded().transpose(2, 0, 1), names="E,px,py,pz"),
        pd.DataFrame(
            {
                name: np.split(values, jets.offsets[1:-1])
                for name, values in samples.to_cartesian(jets).items()
            }
        ),
    ):
        scores = tagger.score(array)
        assert isinstance(scores, np.ndarray)
        np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-4)
    assert tagger.score(np.zeros((0, 5, 4))).shape == tagger.score(records[:0]).shape == (0,)
    with pytest.raises(JettagError, match=r"must be \(jets, particles, 4\)"):
        tagger.score(jets.padded()[0])


def test_logits_of_vector_records_keep_event_nesting(tagger, logits):
    vector = pytest.importorskip("vector")
    jets = load_sample_jets()
    jets_per_event = samples.make_event_sizes(len(jets))
    for components in (samples.to_polar(jets), samples.to_cartesian(jets)):
        events = ak.unflatten(
            vector.zip({name: samples.to_jagged(jets, values) for name, values in components.items()}),
            jets_per_event,
        )
        nested = tagger.logits(events, chunk_size=5)
        assert ak.num(nested).tolist() == jets_per_event.tolist()
        np.testing.assert_allclose(ak.flatten(nested), logits, atol=1e-3)


def test_logits_of_unusable_jets_are_nan(tagger, logits):
    momenta = load_sample_jets().padded()
    unusable_indices = [4, 9, 22]
    momenta[4] = 0
    momenta[9, 1, 2] = np.nan
    momenta[22, 0] = np.inf
    actual = tagger.logits(momenta, chunk_size=4)
    assert np.flatnonzero(np.isnan(actual)).tolist() == unusable_indices
    np.testing.assert_allclose(
        np.delete(actual, unusable_indices), np.delete(logits, unusable_indices), atol=1e-5
    )
    metrics = jettag.evaluate(tagger, {"p4": momenta, "label": load_sample_jets().labels}, chunk_size=3)
    clean = jettag.evaluate(tagger, load_sample_jets()[~np.isnan(actual)])
    assert (metrics.jets, metrics.unusable, metrics.first_unusable) == (23, 3, 4)
    assert metrics.loss == pytest.approx(clean.loss, abs=1e-6)


def test_logits_of_degenerate_constituents_are_finite(tagger, logits):
    momenta = load_sample_jets().padded(200)
    np.testing.assert_allclose(tagger.logits(momenta[:, ::-1]), logits, atol=1e-4)
    momenta[0, 150] = momenta[0, 0]  # a duplicate
    momenta[1, 150] = [5, 0, 0, 5]  # along the beam
    momenta[2, 0, 0] *= 0.9999  # spacelike
    momenta[3, 1:] = 0  # a single constituent
    assert np.isfinite(tagger.logits(momenta)).all()


def test_score_in_wrong_units_raises(tagger, logits):
    momenta_mev = load_sample_jets().padded() * 1000
    with pytest.raises(JettagError, match='units="MeV"'):
        tagger.score(momenta_mev)
    with pytest.raises(JettagError, match='units="GeV"'):
        tagger.score(load_sample_jets(), units="MeV")
    np.testing.assert_allclose(tagger.logits(momenta_mev, units="MeV"), logits, atol=1e-3)


def test_logits_in_mev_with_wide_pt_range_raise(tagger):
    wide_range_tagger = replace(tagger, card=tagger.card.model_copy(update={"pt_range": (20, 3000)}))
    soft_momenta = load_sample_jets().padded() / 20
    assert np.isfinite(wide_range_tagger.logits(soft_momenta)).all()
    with pytest.raises(JettagError, match='units="MeV"'):
        wide_range_tagger.logits(soft_momenta * 1000)


def test_evaluate_with_non_finite_logits_raises(tagger):
    broken = jettag.load(tagger.name, device="cpu")
    original_forward = broken.network.forward
    max_node_count = load_sample_jets().counts.max() + 2
    broken.network.forward = lambda batch: (
        original_forward(batch) / (batch["ptr"].diff() != max_node_count)[:, None]
    )
    with pytest.raises(
        JettagError, match=f"output is not finite for jet {load_sample_jets().counts.argmax()},"
    ):
        jettag.evaluate(broken, load_sample_jets(), chunk_size=2)


def test_evaluate_with_weights_in_only_some_files_raises(tmp_path, tagger):
    files = [
        samples.write_parquet(
            tmp_path / f"{name}.parquet", samples.build_weaver_columns(load_sample_jets()) | {name: [2] * 23}
        )
        for name in ("weight", "mcWeight")
    ]
    with pytest.raises(JettagError, match=r"mcWeight\.parquet: has no weights"):
        jettag.evaluate(tagger, files)
    assert jettag.evaluate(tagger, files, columns={"weight": False}).jets == len(tagger.score(files)) == 46


def test_evaluate_with_weighted_cut_jets_reports_their_metrics(tagger, logits):
    jets = load_sample_jets()
    weights = np.r_[-0.5, np.arange(22.0)]
    passes_cut = jets.counts > 30
    losses = np.logaddexp(0, np.where(jets.labels, -logits, logits))
    metrics = jettag.evaluate(tagger, replace(jets, weights=weights), cuts=["jet_nparticles > 30"])
    assert metrics.loss == pytest.approx(
        np.average(losses[passes_cut], weights=weights[passes_cut]), abs=1e-5
    )
    assert (metrics.jets, metrics["cut"], metrics["outside_pt_range"]) == (
        passes_cut.sum(),
        (~passes_cut).sum(),
        0,
    )
    assert jettag.evaluate(tagger, replace(jets, p4=2 * jets.p4))["outside_pt_range"] == 23
    np.testing.assert_array_equal(tagger.scores(jets).columns["multiplicity"], jets.counts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "has no labels"),
        ({"labels": np.ones(23)}, r"single class \(top\)"),
        ({"labels": np.arange(23)}, "jet 2 has the label 2"),
        ({"labels": np.r_[1, np.nan, np.zeros(21)]}, "jet 1 has the label nan"),
        ({"weights": np.r_[1, 1, np.inf, np.ones(20)]}, "weight of jet 2 is not finite"),
    ],
)
def test_evaluate_with_invalid_labels_raises_unlike_score(tagger, change, message):
    jets = replace(load_sample_jets(), **change)
    with pytest.raises(JettagError, match=message):
        jettag.evaluate(tagger, jets)
    assert np.isfinite(tagger.score(jets)).all()
