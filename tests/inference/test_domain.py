"""A model refuses samples that are plainly outside its domain, and accepts any subset of suitable jets."""

import contextlib
from dataclasses import replace
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

import jettag
from jettag import Jets, JettagError
from jettag.cli import main
from jettag.data.jets import Collection
from jettag.data.pipeline import select_constituents
from jettag.inference.domain import Domain
from jettag.inference.domain_check import OutOfDomainError
from jettag.inference.mistag import fit_calibration
from tests.tagging.runs import build_task
from tests.tagging.untrained import build_untrained_tagger

REFERENCE = Path(__file__).resolve().parents[3] / "shared/data/reference"
PT_RANGE = (550, 650)
FEATURES = {"preprocessing.features": {"part_d0": {}}}


def scale_angles(jets, factor):
    """Scale each constituent's Δη and Δφ, which imitates another jet radius."""
    particles = Jets(jets.p4, np.arange(len(jets.p4) + 1)).kinematics()
    axes = {name: values.repeat(jets.counts) for name, values in jets.kinematics().items()}
    eta = axes["jet_eta"] + factor * (particles["jet_eta"] - axes["jet_eta"])
    phi = axes["jet_phi"] + factor * np.angle(np.exp(1j * (particles["jet_phi"] - axes["jet_phi"])))
    directions = np.stack([np.cosh(eta), np.cos(phi), np.sin(phi), np.sinh(eta)], 1)
    return replace(jets, p4=particles["jet_pt"][:, None] * directions)


def scale_d0(jets, factor):
    return replace(jets, features=jets.features | {"part_d0": factor * jets.features["part_d0"]})


@pytest.fixture(scope="module")
def jets():
    jets = jettag.read_jets("demo:val")
    rng = np.random.default_rng(0)
    features = {
        "part_d0": rng.laplace(0, 0.05, len(jets.p4)),
        "part_is_muon": rng.random(len(jets.p4)) < 0.005,
    }
    columns = {"rho": rng.lognormal(3, 0.3, len(jets)), "year": rng.integers(2016, 2019, len(jets))}
    vertices = Collection(np.arange(len(jets) + 1), {"mass": rng.lognormal(0.5, 0.3, len(jets))})
    return replace(jets, features=features, columns=columns, collections={"sv": vertices})


@pytest.fixture(scope="module")
def domain(jets):
    return Domain.fit(jets[:250], list(jets.features), list(jets.columns), {"sv": ["mass"]})


@pytest.fixture(scope="module")
def tagger(domain):
    return build_untrained_tagger(
        preprocessing={"features": {"part_d0": {}}}, domains=[domain.model_copy(update={"collections": {}})]
    )


def test_domain_fit_estimates_radius(jets, domain):
    assert domain.radius == 0.8
    assert Domain.fit(scale_angles(jets, 0.5), [], [], {}).radius == 0.4


@pytest.mark.parametrize(
    ("modify", "expected"),
    [
        (lambda jets: scale_angles(jets, 0.5), "about R = 0.4, but 0.8"),
        (lambda jets: scale_angles(jets, 1.75), "about R = 1.4, but 0.8"),
        (lambda jets: replace(jets, p4=jets.p4 / 4), "the median pT is 14"),
        (lambda jets: scale_d0(jets, 0.1), "`part_d0` is typically 0.0028, or 0.097 times"),
        (lambda jets: scale_d0(jets, 1000), "`part_d0` is typically 28"),
        (lambda jets: scale_d0(jets, np.nan), "`part_d0` is always 0 or missing"),
        (lambda jets: replace(jets, features={"part_d0": np.full(len(jets.p4), 0.03)}), "is always 0.03"),
        (lambda jets: replace(jets, columns={"rho": 1000 * jets.columns["rho"]}), "`rho` is typically"),
        (lambda jets: replace(jets, columns={"rho": np.full(len(jets), 20)}), "`rho` is always 20"),
        (
            lambda jets: replace(
                jets,
                collections={"sv": replace(jets.collections["sv"], features={"mass": np.arange(1e3, 1250)})},
            ),
            "`sv.mass` is typically",
        ),
    ],
)
def test_violations_modified_sample_name_input_and_amount(jets, domain, modify, expected):
    (violation,) = domain.find_violations(modify(jets[250:]), PT_RANGE)
    assert expected in violation.description


def test_violations_subsets_of_suitable_jets_are_empty(jets, domain):
    jets = jets[250:]
    rng = np.random.default_rng(0)
    subsets = [rng.choice(len(jets), size, replace=False) for size in (1, 2, 8, 12, 40, 100) * 20]
    subsets += [jets.labels == 0, jets.labels == 1, jets.columns["year"] == 2017]
    subsets += [jets.sum_per_jet(jets.features["part_is_muon"]) == 0]
    for values in (*jets.kinematics().values(), jets.columns["rho"]):
        subsets += [values.argsort()[:50], values.argsort()[-50:]]
    assert not any(domain.find_violations(jets[subset], PT_RANGE) for subset in subsets)


def test_violations_copies_of_one_outlier_are_empty(jets, domain):
    assert not domain.find_violations(scale_angles(jets, 0.2)[np.zeros(100, int)], PT_RANGE)


@pytest.mark.parametrize(("radius", "is_outside"), [(0.4, True), (0.6, True), (1.0, False), (1.5, True)])
def test_violations_known_radius_needs_no_sample(jets, domain, radius, is_outside):
    assert bool(domain.find_violations(jets[:1], PT_RANGE, radius)) == is_outside


@pytest.mark.parametrize(
    "command", ["predict", "eval", "vary", "explain", "symmetry", "compare", "calibrate"]
)
def test_command_out_of_domain_refuses_unless_allowed(tmp_path, monkeypatch, capsys, jets, tagger, command):
    monkeypatch.chdir(tmp_path)
    tagger.save("m.safetensors")
    jets = scale_d0(jets[:40], 0.1)
    particles = jets.to_awkward().constituents
    columns = {f"part_{name.removeprefix('part_')}": particles[name] for name in particles.fields}
    ak.to_parquet(ak.Array(columns | {"label": jets.labels}), "cm.parquet")
    arguments = [command, "m.safetensors", *(["m.safetensors", "--data"] if command == "compare" else [])]
    arguments += [
        "cm.parquet",
        *{"predict": ["--out", "s.csv"], "calibrate": ["--out", "c"]}.get(command, []),
    ]
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    assert "--allow-out-of-domain" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cm.parquet", "m.safetensors"]
    with contextlib.suppress(SystemExit):
        main([*arguments, "--allow-out-of-domain"])
    error = capsys.readouterr().err
    assert "too few background jets" in error if command == "calibrate" else not error


@pytest.mark.parametrize("chunk_size", [3, None])
def test_score_out_of_domain_refuses_unless_allowed(tmp_path, jets, tagger, chunk_size):
    jets = scale_d0(jets[:30], 0.1)
    with pytest.raises(OutOfDomainError, match="allow_out_of_domain=True"):
        tagger.score(jets, chunk_size=chunk_size)
    expected = tagger.score(jets, chunk_size=chunk_size, allow_out_of_domain=True)
    tagger.save(path := tmp_path / "m.safetensors")
    np.testing.assert_array_equal(
        jettag.load(path, allow_out_of_domain=True).score(jets, chunk_size=chunk_size), expected
    )


def test_score_one_outside_jet_per_call_warns_once(jets, tagger):
    tagger = replace(tagger)
    jets = scale_d0(jets, 0.1)
    with pytest.warns(UserWarning, match="`part_d0` is typically") as records:
        scores = [tagger.score(jets[index]) for index in range(70)]
    assert len(records) == 1
    assert np.isfinite(scores).all()


def test_score_loop_of_small_calls_refuses_within_interval(jets, tagger):
    tagger = replace(tagger)
    for start in range(20):
        tagger.score(jets[start : start + 8])
    with pytest.raises(OutOfDomainError):
        list(map(tagger.score, [scale_d0(jets[:32], 0.01)] * 8))


def test_checksum_without_domain_is_unchanged(tagger):
    assert replace(tagger, card=tagger.card.model_copy(update={"domains": ()})).checksum == tagger.checksum


@pytest.mark.parametrize("pt_factor", [1, 4])
def test_predict_jet_outside_range_is_counted_without_mistag(tmp_path, jets, pt_factor):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(600, 2))
    calibration = fit_calibration(logits, rng.uniform(0, 110, (600, 1)), None, ["jet_mass"], 0)
    tagger = build_untrained_tagger(calibration=calibration)
    jets = replace(jets[:50], p4=jets[:50].p4 * pt_factor)
    is_outside = (jets.kinematics()["jet_mass"] > calibration.ranges[0][1]) | (pt_factor > 1)
    assert jettag.predict(tagger, jets, out=tmp_path / "s.parquet").without_mistag == is_outside.sum() > 0
    outputs = ak.from_parquet(tmp_path / "s.parquet")
    np.testing.assert_array_equal(np.isnan(outputs.mistag), is_outside)
    assert np.isfinite(outputs.score.to_numpy()).all()


def test_train_other_domain_checks_teacher_and_test_but_not_start(tmp_path, jets):
    jets = replace(jets, columns={}, collections={})
    narrow = scale_angles(jets, 0.5)
    distil = {"distil.teacher": "top-reln-plus-tiny", "data.classes": ["qcd", "top"]}
    with pytest.raises(OutOfDomainError, match=r"teacher top-reln-plus-tiny.*R = 0\.4"):
        build_task(distil, train=narrow)
    with pytest.raises(OutOfDomainError, match="part_d0"):
        build_task(FEATURES, train=jets[:250], test=scale_d0(jets[250:], 0.1))
    build_task(distil | {"allow_out_of_domain": True}, train=narrow[:150])
    overrides = {"start_from": "top-reln-plus-tiny", "data.train": narrow[:100], "train.epochs": 1}
    overrides["data.classes"] = ["qcd", "top"]
    jettag.train("fine-tune", overrides, out=tmp_path / "tuned")
    assert [domain.radius for domain in jettag.load(tmp_path / "tuned").card.domains] == [0.4]
    jettag.ensemble(tmp_path / "tuned", "top-reln-plus-tiny", out=tmp_path / "e.safetensors")
    for sample in (jets, narrow):
        with pytest.raises(OutOfDomainError, match="radius"):
            jettag.load(tmp_path / "e.safetensors").score(sample[:100])


def test_score_model_with_cuts_checks_constituents_that_pass(jets):
    is_track = np.random.default_rng(0).random(len(jets.p4)) < 0.5
    features = {
        "part_d0": np.where(is_track, jets.features["part_d0"], -999),
        "part_is_track": 1.0 * is_track,
    }
    jets = replace(jets, features=features, columns={}, collections={})
    tagger = build_task(FEATURES | {"data.cuts": ["part_is_track > 0"]}, train=jets).tagger
    np.testing.assert_array_equal(tagger.logits(select_constituents(jets, is_track)), tagger.logits(jets))
    scaled = replace(jets, features=features | {"part_d0": np.where(is_track, 10, 1) * features["part_d0"]})
    with pytest.raises(OutOfDomainError, match="part_d0"):
        tagger.logits(scaled)


@pytest.mark.filterwarnings("ignore:.*pT range")
def test_score_cuts_that_remove_most_pt_accept_training_jets(tmp_path, jets):
    jets = replace(jets, features={}, columns={}, collections={})
    soft = build_task({"data.cuts": ["part_pt < 2"]}, train=jets[:200], val=jets[200:]).tagger
    assert np.isfinite(soft.logits(jets)).mean() > 0.9
    with pytest.raises(JettagError, match="MeV"):
        soft.logits(replace(jets, p4=1000 * jets.p4))
    model_paths = [tmp_path / "soft.safetensors", tmp_path / "plain.safetensors"]
    soft.save(model_paths[0])
    build_task({}, train=jets).tagger.save(model_paths[1])
    jettag.ensemble(*model_paths, out=tmp_path / "e.safetensors")
    assert jettag.evaluate(tmp_path / "e.safetensors", jets).notes["outside_pt_range"] < 10


def test_open_without_impact_parameters_advises_general():
    with pytest.raises(JettagError, match=r"d0val.*such as `general`"):
        jettag.load("general-tracks").score("demo:val")


@pytest.mark.skipif(not REFERENCE.exists(), reason="needs the reference samples")
@pytest.mark.filterwarnings("ignore:.*pT range")
@pytest.mark.parametrize("name", ["cms_pfnano.root", "jetclass2_100.parquet"])
def test_general_tracks_real_sample_is_inside_domain(name):
    assert np.isfinite(jettag.load("general-tracks").score(REFERENCE / name)).all()
