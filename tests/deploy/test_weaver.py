"""The import of weaver checkpoints, compared with weaver-core's loader and networks."""

import awkward as ak
import numpy as np
import pytest
import torch
import uproot

import jettag
from jettag import JettagError
from jettag.deploy.weaver import import_weaver
from jettag.inference.model_card import read_tagger
from tests.deploy.weaver_models import (
    CONFIG,
    LENGTH,
    build_particlenet,
    build_transformer,
    build_weaver_inputs,
    compute_features,
    compute_weaver_logits,
    import_state,
    write_data_config,
    write_jets,
)

pytest.importorskip("weaver")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_jets(tmp_path_factory.mktemp("weaver"))


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (build_particlenet, []),
        (
            lambda: build_particlenet(conv_params=[(5, (8, 4)), (5, (4,))], fc_params=[(8, 0), (6, 0)]),
            ["neighbours=5"],
        ),
        (build_transformer, []),
        (lambda: build_transformer(use_pre_activation_pair=False, fc_params=[(12, 0.1)]), []),
        (lambda: build_transformer(version=2, num_cls_layers=0), []),
        (lambda: build_transformer(version=3), []),
        (lambda: build_transformer(pair_embed_dims=None), []),
    ],
)
def test_import_weaver_of_each_variant_matches_weaver_logits(tmp_path, file, build, options):
    network = build()
    model = import_state(tmp_path, torch.nn.ModuleDict({"mod": network}).state_dict(), *options)
    top, qcd = compute_weaver_logits(network, tmp_path / "data.yaml", file).T
    assert np.std(top - qcd) > 0.02 and read_tagger(model).card.classes == ("QCD", "Top")
    np.testing.assert_allclose(jettag.load(model).logits(file), top - qcd, atol=1e-3)


def test_import_weaver_of_0_4_checkpoint_matches_weaver_logits(tmp_path, file):
    network = build_transformer(use_pre_activation_pair=False)
    legacy_state = {
        name.replace("in_proj.", "in_proj_"): value.clone() for name, value in network.state_dict().items()
    }
    with pytest.raises(JettagError, match="pair_activation"):
        import_state(tmp_path, legacy_state)
    model = import_state(tmp_path, legacy_state, "pair_activation=true")
    network.load_state_dict(legacy_state)
    top, qcd = compute_weaver_logits(network, tmp_path / "data.yaml", file).T
    np.testing.assert_allclose(jettag.load(model).logits(file), top - qcd, atol=1e-3)


@pytest.mark.parametrize("inputs", ["kin", "kinpid", "full"])
def test_import_weaver_of_released_particlenet_matches_weaver(tmp_path, file, reference, inputs):
    checkpoint = reference / f"weaver/ParticleNet_{inputs}.pt"
    config = reference / f"weaver/JetClass_{inputs}.yaml"
    import_weaver(checkpoint, config, out=tmp_path / "model.safetensors")
    tagger = jettag.load(tmp_path / "model.safetensors")
    weaver_inputs = build_weaver_inputs(config, file)
    features = compute_features(tagger, tagger.read(file))
    np.testing.assert_allclose(features, weaver_inputs["features"].mT[weaver_inputs["mask"][:, 0]], atol=1e-5)
    network = load_released_network(checkpoint, features.shape[1])
    np.testing.assert_allclose(tagger.logits(file), compute_weaver_logits(network, config, file), atol=1e-3)


def load_released_network(checkpoint, feature_count):
    from weaver.nn.model.ParticleTransformer import ParticleTransformer

    if checkpoint.name.startswith("ParT"):
        network = ParticleTransformer(feature_count, 10, use_pre_activation_pair=False, trim=False)
    else:
        blocks = [(16, (width,) * 3) for width in (64, 128, 256)]
        network = build_particlenet(
            feature_count, 10, conv_params=blocks, fc_params=[(256, 0)], use_fusion=False
        )
    torch.nn.ModuleDict({"mod": network}).load_state_dict(torch.load(checkpoint, "cpu", weights_only=True))
    return network.eval()


@pytest.mark.parametrize("name", ["ParticleNet_full.pt", "ParT_full.pt"])
def test_import_weaver_on_official_jets_matches_weaver(tmp_path, reference, name):
    config = reference / "weaver/JetClass_full.yaml"
    import_weaver(reference / "weaver" / name, config, out=tmp_path / "model.safetensors")
    tagger = jettag.load(tmp_path / "model.safetensors")
    network = load_released_network(reference / "weaver" / name, 17)
    with uproot.open(reference / "jetclass/val/TTBar_120.root") as root_file:
        jetclass = root_file["tree"].arrays(entry_stop=10)
    for jets in (jetclass, ak.from_parquet(reference / "jetclass2_100.parquet")[:10]):
        ak.to_parquet(jets, path := tmp_path / "jets.parquet")
        np.testing.assert_allclose(
            tagger.logits(path), compute_weaver_logits(network, config, path), atol=1e-3
        )


def test_import_weaver_with_infinite_feature_clips_it_as_weaver(tmp_path, file):
    config = CONFIG | {"new_variables": CONFIG["new_variables"] | {"pt_log": "np.log(abs(part_charge))"}}
    torch.save(build_particlenet().state_dict(), tmp_path / "net.pt")
    import_weaver(tmp_path / "net.pt", write_data_config(tmp_path, config), out=tmp_path / "a.safetensors")
    tagger = jettag.load(tmp_path / "a.safetensors")
    assert compute_features(tagger, tagger.read(file))[:, :2].min(axis=0)[0] == -5


def test_import_weaver_of_transformer_without_four_vectors_raises(tmp_path):
    inputs = CONFIG["inputs"] | {"pf_vectors": {"length": LENGTH, "vars": ["pfcand_e", "pfcand_p"] * 2}}
    torch.save(build_transformer().state_dict(), tmp_path / "net.pt")
    with pytest.raises(JettagError, match="vectors are not px, py, pz and energy"):
        import_weaver(
            tmp_path / "net.pt",
            write_data_config(tmp_path, CONFIG | {"inputs": inputs}),
            out=tmp_path / "a.safetensors",
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_particlenet(conv_params=[(5, (8, 8))]), "neighbours=16"),
        (lambda: build_particlenet(features=5), "5 features and 2 classes"),
        (lambda: build_transformer(version=3.5), "a variant that cannot be imported"),
        (lambda: torch.nn.Linear(2, 2), "neither a ParticleNet nor"),
    ],
)
def test_import_weaver_of_unsupported_checkpoint_raises(tmp_path, build, message):
    with pytest.raises(JettagError, match=message):
        import_state(tmp_path, build().state_dict())
    assert not (tmp_path / "model.safetensors").exists()
