import pickle

import numpy as np
import pytest
import torch

import jettag
from jettag.deploy.lorentznet import import_lorentznet
from jettag.storage.model_file import read_model, write_model


@pytest.mark.parametrize("pairs", ["fused", "dense", "edges"])
def test_import_lorentznet_released_weights_reproduces_logits(reference, tmp_path, pairs):
    import_lorentznet(reference / "lorentznet_top.pt", tmp_path / "model")
    jet_count = 1000 if pairs == "fused" else 30
    jets = jettag.read_jets(reference / "toptag_test_1000.h5")[:jet_count]
    expected = np.genfromtxt(reference / "lorentznet_top_logits.csv", delimiter=",", names=True)["logit"]
    assert (
        np.abs(jettag.load(tmp_path / "model", pairs=pairs).logits(jets) - expected[:jet_count]).max() < 1e-3
    )


def test_import_lorentznet_pickle_payload_is_not_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    (tmp_path / "bad.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(jettag.JettagError, match=r"bad\.pt: .*plain tensors"):
        import_lorentznet(tmp_path / "bad.pt", tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.pt"]


def test_import_lorentznet_invalid_arguments_raises(tmp_path):
    torch.save({"embedding.weight": torch.ones(4, 8)}, tmp_path / "other.pt")
    with pytest.raises(jettag.JettagError, match="does not hold the layers"):
        import_lorentznet(tmp_path / "other.pt", tmp_path / "model")
    with pytest.raises(jettag.JettagError, match="is an input"):
        import_lorentznet(tmp_path / "other.pt", tmp_path / "other.pt", overwrite=True)


def test_read_model_corrupt_file_never_returns_wrong_data(tmp_path):
    path = tmp_path / "model"
    weights = {"w": torch.arange(40.0)}
    write_model(path, weights, {"classes": ["a", "b"]})
    original = path.read_bytes()
    header = read_model(path)[1]
    rejected_count = 0
    for offset in range(len(original)):
        for damaged in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                actual = read_model(path)
            except jettag.JettagError:
                rejected_count += 1
            else:
                assert actual[1] == header and torch.equal(actual[0]["w"], weights["w"])
    assert rejected_count > len(original)
