import numpy as np
import pytest

import jettag
from jettag.data.augmentation import AugmentationConfig
from jettag.storage.model_file import list_shipped_weights

# The weights of jettag 0.2.0, by their present names.
RELEASED_CHECKSUMS = {
    "general": "b81991e9554b",
    "general-tracks-v1": "cb355ebb245c",
    "top-reln": "b4aae99aca8a",
    "top-reln-plus-v2": "2695a45cc632",
    "top-reln-plus-tiny-v1": "f2d76f3e9d92",
    "top-reln-plus-v1": "b56fded7efe4",
}


@pytest.mark.parametrize(
    ("name", "auc"),
    [("top-reln-plus", 0.985), ("top-reln-plus-tiny", 0.985), ("top-reln", 0.98), ("general", 0.98)],
)
def test_shipped_weights_with_soft_particles_keep_their_performance(name, auc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert jettag.evaluate(name, "demo:test").auc > auc
    jets = jettag.read_jets("demo:test")[:50]
    tagger = jettag.load(name)
    augmented = AugmentationConfig(soft=20, soft_pt=1e-3).apply(jets, np.random.default_rng(0), full=True)
    assert len(augmented.p4) == len(jets.p4) + 1000
    np.testing.assert_allclose(tagger.logits(augmented), tagger.logits(jets), atol=1e-4)


def test_shipped_weights_are_small():
    assert max(path.stat().st_size for path in list_shipped_weights().values()) < 2e6


@pytest.mark.parametrize(("name", "checksum"), RELEASED_CHECKSUMS.items())
def test_released_weights_keep_their_checksum(name, checksum):
    assert jettag.load(name).checksum.startswith(checksum)


def test_general_tracks_on_reference_layouts_gives_finite_scores(reference):
    tagger = jettag.load("general-tracks")
    for file, jets in (("delphes_events.root", "JetPUPPIAK8"), ("cms_pfnano.root", "FatJet")):
        scores = tagger.score(reference / file, columns={"jets": jets})
        assert scores.shape[1] == 10 and np.isfinite(scores).all() and len(set(scores.argmax(1))) > 1


def test_top_tagger_on_reference_jets_keeps_its_auc(reference):
    assert jettag.evaluate("top-reln-plus", reference / "toptag_test_1000.h5").auc > 0.9892 - 0.003


def test_load_with_run_named_like_shipped_weights_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jets = jettag.read_jets("demo:test")[:50]
    shipped = jettag.load("top-reln-plus").logits(jets)
    options = {"data.train": "demo:val", "train.epochs": 1}
    assert jettag.train("fine-tune", options, out="top-reln-plus")["auc"] > 0.95
    assert np.abs(jettag.load("./top-reln-plus").logits(jets) - shipped).max() > 1e-3
    with pytest.raises(jettag.JettagError, match="names both"):
        jettag.load("top-reln-plus")


def test_ensemble_of_different_min_pt_ignores_soft_particles(tmp_path):
    members = ("top-reln-plus-v1", "top-reln-plus")
    jets = jettag.read_jets("demo:test", cuts=["part_pt > 0.1"])[:20]
    jettag.ensemble(*members, out=tmp_path / "both.safetensors")
    augmented = AugmentationConfig(soft=20, soft_pt=1e-3).apply(jets, np.random.default_rng(0), full=True)
    expected = np.mean([jettag.load(name).logits(jets) for name in members], 0)
    np.testing.assert_allclose(
        jettag.load(tmp_path / "both.safetensors").logits(augmented), expected, atol=1e-4
    )
