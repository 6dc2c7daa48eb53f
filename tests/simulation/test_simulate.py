import json
import os

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest

import jettag
from jettag import JettagError
from jettag.data.classes import JETCLASS_CLASSES
from jettag.simulation import config, delphes, fast, flavour, pythia, samples
from jettag.simulation.clustering import cluster_and_match
from jettag.simulation.config import SimulationConfig

pytest.importorskip("pythia8mc")
pytest.importorskip("fastjet")

needs_delphes = pytest.mark.skipif(not os.environ.get("JETTAG_DELPHES"), reason="needs JETTAG_DELPHES")


def simulate_jets(name, event_count, generator=pythia, **options):
    run, *_ = SimulationConfig(classes=[name], **options).plan_runs(0)
    return cluster_and_match(generator.generate_events(run, 7, event_count), run)


def median(values):
    return np.median(np.asarray(values))


def test_simulate_any_division_of_work_gives_same_jets(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "JETS_PER_RUN", 7)
    options = {"jets": 41, "classes": ["W", "top", "qcd"]}
    samples.simulate(tmp_path / "a.root", workers=2, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["a.root"]
    jets = jettag.read_jets(tmp_path / "a.root", features=["pid"], keep=["label"])
    labels, kinematics = jets.columns["label"], jets.kinematics()
    assert np.bincount(labels).tolist() == [14, 14, 13]
    assert 550 < kinematics["jet_pt"].min() < kinematics["jet_pt"].max() < 650
    masses = [median(kinematics["jet_mass"][labels == label]) for label in (1, 2)]
    assert masses == pytest.approx([173, 80.4], abs=8)
    assert not np.isin(abs(jets.features["pid"]), [12, 14, 16]).any()

    # One task of an array makes the second part, and a later job only what is missing.
    directory = f"{tmp_path}/parts/"
    with monkeypatch.context() as array:
        for name, value in {"ID": 4, "MIN": 3, "COUNT": 2}.items():
            array.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        samples.simulate(directory, workers=1, **options)
    (second,) = (tmp_path / "parts").glob("*.parquet")
    modification_time = second.stat().st_mtime_ns
    samples.simulate(directory, workers=1, **options)
    assert second.name == "part_00001.parquet" and second.stat().st_mtime_ns == modification_time
    np.testing.assert_array_equal(jettag.read_jets(directory).p4, jets.p4)
    with pytest.raises(JettagError, match="another `seed`"):
        samples.simulate(directory, seed=1, **options)


def test_simulate_interrupted_by_earlier_release_resumes_hidden_directory(tmp_path):
    record = SimulationConfig(jets=2).model_dump(mode="json", exclude={"background", "fast"})
    for digest, seed in (("0000aaaa", 1), ("1111bbbb", 0)):
        directory = tmp_path / f".a[1].parquet.{digest}"
        directory.mkdir()
        (directory / "recipe.json").write_text(json.dumps(record | {"seed": seed}))
        ak.to_parquet(ak.Array({"seed": [seed + 7] * 2}), directory / "part_00000.parquet")
    samples.simulate(tmp_path / "a[1].parquet", jets=2)
    assert pq.read_table(tmp_path / "a[1].parquet")["seed"].to_pylist() == [7, 7]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".a[1].parquet.0000aaaa", "a[1].parquet"]


@needs_delphes
@pytest.mark.parametrize(
    ("name", "origins", "options"),
    [("b", {3, 4}, {}), ("tau", {6}, {"detector": "cms", "fast": True})],
)
def test_flavour_jets_have_displaced_tracks_of_their_hadrons(name, origins, options, tmp_path, monkeypatch):
    monkeypatch.setattr(fast, "LIBRARY_SIZE", 10)
    run = SimulationConfig(classes=name, **options).plan_runs(0)[-1]
    event_count = 600 if name == "tau" else 60  # a τ jet seldom has a prompt track, and a width needs many
    ak.to_parquet(flavour.generate_jets(run, 7, event_count), tmp_path / "jets.parquet")
    names = "ftagTruthOriginLabel", "ftagTruthVertexIndex", "lifetimeSignedD0Significance"
    jets = jettag.read_jets(tmp_path / "jets.parquet", features=names)
    assert set(jets.labels) == {("light", "c", "b", "tau").index(name)}
    origin, vertex, significance = (jets.features[name] for name in names)
    is_decay = np.isin(origin, list(origins))
    assert is_decay.sum() > 0.9 * np.isin(origin, [3, 4, 5, 6]).sum() > len(jets)
    assert np.mean(vertex[is_decay] > 0) > 0.9 and np.mean(significance[is_decay] > 0) > 0.65
    assert not vertex[origin == 2].any() and significance[origin == 2].std() == pytest.approx(1, abs=0.25)
    assert (origin > 0).all()


def test_plan_runs_cover_all_jets_with_distinct_seeds():
    plan = SimulationConfig(jets=61_234, classes="jetclass", pt_range=(300, 2000), spectrum="flat")
    runs = [run for part in range(plan.part_count) for run in plan.plan_runs(part)]
    assert sum(run.jet_count for run in runs) == 61_234 and set(plan.classes) == set(JETCLASS_CLASSES)
    keys = {run.seed_key for run in runs}
    assert len(keys) == len(runs)
    assert not keys & {run.seed_key for run in plan.model_copy(update={"seed": 1}).plan_runs(0)}


@pytest.mark.parametrize(
    ("name", "mass"), [("Hbb", 125), ("H4q", 125), ("Hqql", 125), ("z", 91.2), ("Tbl", 173), ("gluon", 0)]
)
def test_truth_columns_describe_originating_particle(name, mass):
    jets = simulate_jets(name, 40, pt_range=(500, 1000))
    assert len(jets) > 4
    assert median(jets.truth_mass) == pytest.approx(mass, abs=2)
    assert median(jets.jet_pt / jets.truth_pt) == pytest.approx(0.85 if name[-1] == "l" else 1, abs=0.15)


def test_hqql_leptons_have_both_charges(tmp_path):
    samples.simulate(tmp_path / "jets.parquet", jets=40, classes="Hqql", pt_range=(500, 1000), workers=1)
    jets = ak.from_parquet(tmp_path / "jets.parquet")
    leptons = jets.part_isElectron + jets.part_isMuon > 0
    hardest = ak.argmax(jets.part_energy * leptons, axis=1, keepdims=True)
    assert ak.mean(jets.part_charge[hardest]) == pytest.approx(0, abs=0.25)


@pytest.mark.parametrize("detector", [None, pytest.param("cms", marks=needs_delphes)])
def test_products_with_or_without_radiation_list_each_lepton_once(detector):
    (run,) = SimulationConfig(jets=1, classes="Tbl", detector=detector).plan_runs(0)
    codes = abs((delphes if detector else pythia).generate_events(run, 1, 30).products.pid)
    assert ak.sum((codes == 11) | (codes == 13), axis=1).tolist() == [2] * 30


def test_resonance_jet_mass_follows_wide_truth_spectrum():
    jets = simulate_jets("resonance", 80, pt_range=(800, 1200))
    assert np.ptp(np.asarray(jets.truth_mass)) > 150
    assert median(abs(jets.jet_mass / jets.truth_mass - 1)) < 0.1


def test_generator_options_change_kinematics():
    wide = {"pt_range": (1000, 2000)}
    baseline = simulate_jets("top", 100, **wide)
    assert median(baseline.jet_pt) < 1250 and set(baseline.jet_rank.tolist()) == {0, 1}
    flat = simulate_jets("top", 200, spectrum="flat", leading_only=True, **wide)
    assert median(flat.jet_pt) == pytest.approx(1500, abs=130) and not ak.any(flat.jet_rank)
    assert median(simulate_jets("top", 30, underlying_event=True, **wide).jet_nparticles) > median(
        baseline.jet_nparticles
    )
    narrow = simulate_jets("top", 30, radius=0.4, **wide)
    assert ak.max(abs(narrow.part_dphi)) < 0.6 < ak.max(abs(baseline.part_dphi))
    assert median(simulate_jets("top", 15, shower="vincia", **wide).jet_mass) == pytest.approx(180, abs=25)


@needs_delphes
@pytest.mark.parametrize("detector", ["cms", "atlas"])
def test_detector_impact_parameters_separate_b_decays(detector):
    def compute_significances(name):
        jets = simulate_jets(name, 40, delphes, detector=detector, pt_range=(500, 1000))
        tracks = jets.part_d0err > 0
        assert not ak.any(tracks & (jets.part_charge == 0))
        return np.asarray(ak.flatten(abs(jets.part_d0val[tracks] / jets.part_d0err[tracks])))

    light, heavy = compute_significances("gluon"), compute_significances("Hbb")
    assert median(light) == pytest.approx(0.75, abs=0.2)
    assert np.mean(heavy > 5) > np.mean(light > 5) + 0.1


@pytest.mark.parametrize("detector", [None, pytest.param("cms", marks=needs_delphes)])
def test_fast_jets_match_full_simulation(detector, monkeypatch):
    monkeypatch.setattr(fast, "LIBRARY_SIZE", 60)
    options = {"detector": detector, "pt_range": (500, 1000), "underlying_event": True}

    def summarize(jets):
        summary = [ak.mean(jets.jet_nparticles), median(jets.jet_mass), median(jets.jet_pt)]
        return np.array(summary)

    expected = simulate_jets("Hbb", 200, delphes if detector else pythia, **options)
    actual = simulate_jets("Hbb", 300, fast, fast=True, **options)
    assert actual.fields == expected.fields
    np.testing.assert_allclose(summarize(actual), summarize(expected), rtol=0.1)
    if detector:  # production vertices reach Delphes
        displaced = [
            ak.mean(ak.sum(abs(j.part_d0val) > 5 * j.part_d0err, axis=1)) for j in (actual, expected)
        ]
        assert displaced[0] == pytest.approx(displaced[1], rel=0.2)
    else:  # negative control: the overlay matters
        bare = simulate_jets("Hbb", 100, fast, fast=True, **options | {"underlying_event": False})
        assert summarize(bare)[0] < 0.9 * summarize(expected)[0]


def test_z_jets_background_is_mostly_quarks():
    quark_fractions = [
        ak.mean(simulate_jets("qcd", 150, background=background).truth_pid != 21)
        for background in ("dijets", "z-jets")
    ]
    assert quark_fractions[0] < 0.6 and quark_fractions[1] > 0.7


@needs_delphes
def test_pileup_adds_neutral_particles_only(monkeypatch):
    monkeypatch.setattr(delphes, "PILEUP_EVENT_COUNT", 50)
    card = str(delphes.find_card("cms"))
    without_pileup, with_pileup = (
        simulate_jets("w", 20, delphes, detector=card, pileup=mean) for mean in (0, 60)
    )
    tracks, neutrals = (
        [
            ak.mean(ak.sum((jets.part_charge != 0) == charged, axis=1))
            for jets in (without_pileup, with_pileup)
        ]
        for charged in (True, False)
    )
    assert neutrals[1] > neutrals[0] + 15 and tracks[1] < tracks[0] + 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "qcd,strange"}, "Choose among"),
        ({"classes": "qcd,tau"}, "cannot mix"),
        ({"classes": "flavour", "detector": "top-tagging"}, "no impact parameters"),
        ({"pileup": 20}, "needs a detector"),
        ({"pt_range": (600, 500)}, "rising pT range"),
        ({"detector": "cms"}, "conda-forge"),
    ],
)
def test_simulate_invalid_options_are_refused_without_output(tmp_path, monkeypatch, options, message):
    monkeypatch.setenv("JETTAG_DELPHES", str(tmp_path))
    with pytest.raises(JettagError, match=message):
        samples.simulate(tmp_path / "jets.parquet", **options)
    assert not list(tmp_path.iterdir())
