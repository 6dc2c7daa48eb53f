"""top-images and top-multistream."""

import numpy as np
import pandas as pd
import pytest
import torch
import vector

import jettag
from jettag.data.batching import build_batch
from jettag.data.jets import Jets
from jettag.errors import JettagError
from jettag.inference.model_card import read_tagger
from jettag.models.images import ImagesConfig
from jettag.training.launch import check_config
from tests.training.jobs import read_final_state, run_training_job

JETS = jettag.read_jets("demo:test")[:100]
RUN_OVERRIDES = {"data.train": "demo:val", "train.epochs": 2, "train.batch_size": 32}
MODEL_OVERRIDES = {"model.fields": [2, 4], "model.kernels": [4, 4], "model.pixels": 16}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    jettag.train(
        "top-images",
        RUN_OVERRIDES | MODEL_OVERRIDES | {"model.integration": "monomials", "train.epochs": 6},
        out=directory / "images",
    )
    jettag.train(
        "top-multistream",
        RUN_OVERRIDES | {"streams.images": str(directory / "images")},
        out=directory / "both",
    )
    return directory


def transform_jet(jet, transform):
    """Apply `transform` to each η + iφ about the jet axis. The jet ends up across φ = π."""
    p = vector.array(dict(zip(("E", "px", "py", "pz"), jet.p4.astype(float).T, strict=True)))
    z = p.eta + 1j * p.deltaphi(p[0])
    z = transform(z - np.average(z, weights=p.pt)) + 0.5 + 3j
    p4 = p.pt * np.array([np.cosh(z.real), np.cos(z.imag), np.sin(z.imag), np.sinh(z.real)])
    return build_batch(Jets(p4.T[::-1], jet.offsets))


@pytest.mark.parametrize("integration", ["global_sum", "monomials"])
def test_image_network_is_invariant_to_quarter_turns_and_flips(integration):
    torch.manual_seed(0)
    network = ImagesConfig(symmetry="rotations_and_flips", angles=4, integration=integration).build(2, 2)
    network.double()(build_batch(JETS))  # so that the normalisation has seen jets
    expected = network.eval()(build_batch(JETS[:3]))
    for row in range(3):
        for transform in (lambda z: z, lambda z: 1j * z, np.negative, np.conj):
            assert (network(transform_jet(JETS[row : row + 1], transform)) - expected[row]).abs().max() < 1e-9
        assert (
            network(transform_jet(JETS[row : row + 1], lambda z: 1.2 * z)) - expected[row]
        ).abs().max() > 1e-5


def test_image_models_work_with_scoring_commands(runs_directory, tmp_path):
    assert jettag.evaluate(runs_directory / "images", "demo:test").auc > 0.93
    assert jettag.evaluate(runs_directory / "both", "demo:test").auc > 0.98
    assert "images" in str(
        jettag.compare(runs_directory / "images", runs_directory / "both", data="demo:val")
    )
    for name in ("images", "both"):
        jettag.predict(runs_directory / name, "demo:test", out=tmp_path / f"{name}.csv")
        single_jet_logits = jettag.load(runs_directory / name, pairs="dense").logits(JETS[7:8])
        assert pd.read_csv(tmp_path / f"{name}.csv").logit[7] == pytest.approx(single_jet_logits[0], abs=1e-4)


def test_export_pruned_streams_matches_torch(runs_directory, tmp_path):
    pytest.importorskip("onnxscript")
    assert jettag.export(runs_directory / "both", out=tmp_path / "both.onnx") < 1e-3


@pytest.mark.parametrize(
    "p4", [[[600, 600, 0, 0]], [[600, 600, 0, 0], [50, 0, 0, 50]], [[600, 600, 0, 0], [9, -9, 0, 0]]]
)
def test_image_network_degenerate_jets_score_finite(runs_directory, p4):
    assert np.isfinite(jettag.load(runs_directory / "images").logits(np.array([p4], float))).all()


def test_multistream_training_leaves_stream_weights_unchanged(runs_directory):
    streams = read_tagger(runs_directory / "both").network.member_networks
    for stream, source in zip(streams, (runs_directory / "images", "top-reln-plus"), strict=True):
        original = read_tagger(source).network.state_dict()
        assert all(torch.equal(value, original[name]) for name, value in stream.state_dict().items())


def test_multistream_unsuitable_stream_raises(runs_directory, tmp_path):
    charge = {"preprocessing.features": {"charge": {}}, "train.epochs": 1}
    jettag.train("top-images", RUN_OVERRIDES | MODEL_OVERRIDES | charge, out=tmp_path / "charge")
    for stream, message in (
        (tmp_path / "charge", "reads the features"),
        (runs_directory / "both", "must end in a linear layer"),
        (tmp_path / "none", "no such model"),
    ):
        with pytest.raises(JettagError, match=message):
            jettag.train(
                "top-multistream", RUN_OVERRIDES | {"streams.images": str(stream)}, out=tmp_path / "run"
            )


@pytest.mark.parametrize(
    ("method", "batch_size", "rank_count"), [("least_squares", 16, 2), ("connectivity", 2, 3)]
)
def test_pruning_on_several_ranks_matches_single_rank(tmp_path, method, batch_size, rank_count):
    (tmp_path / "config.yaml").write_text(
        "base: top-images\nmodel: {integration: monomials, fields: [2], kernels: [4], pixels: 8}"
    )
    overrides = (
        f"model.selection.method={method}",
        f"train.batch_size={batch_size}",
        "train.learning_rate=1e-4",
    )
    for count in (1, rank_count):
        run_directory = tmp_path / str(count)
        config = tmp_path / "config.yaml"
        assert (
            run_training_job(run_directory, *overrides, "train.epochs=1", config=config, size=(), ranks=count)
            == [0] * count
        )
    expected, actual = (read_final_state(tmp_path / str(count)) for count in (1, rank_count))
    for name in ("integration.kept", "hidden.weight", "backbone.convolutions.0.weight"):
        torch.testing.assert_close(
            *(state[f"model/classifier.{name}"] for state in (expected, actual)), atol=1e-3, rtol=0
        )


def test_fine_tuning_keeps_pruning_but_rejects_multistream(runs_directory, tmp_path):
    jettag.train(
        "fine-tune", RUN_OVERRIDES | {"start_from": str(runs_directory / "images")}, out=tmp_path / "run"
    )
    before, after = (
        read_tagger(run).network.classifier for run in (runs_directory / "images", tmp_path / "run")
    )
    assert after.integration.active_indices == before.integration.active_indices
    with pytest.raises(JettagError, match="both: joins finished models"):
        jettag.train(
            "fine-tune", RUN_OVERRIDES | {"start_from": str(runs_directory / "both")}, out=tmp_path / "other"
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.pixels=26"], "cannot be halved"),
        (["model.pixels=128", "model.integration=attention"], "attention takes maps of up to 16"),
        (["model.fields=[512,512]", "model.kernels=[15,15]"], "too much memory"),
        (["data.columns.weight=nope"], "nope"),
    ],
)
def test_check_config_invalid_image_model_raises(overrides, message):
    with pytest.raises(JettagError, match=message):
        check_config("top-images", ["data.train=demo:val", *overrides])
