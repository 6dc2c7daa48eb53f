"""coffea's NanoEvents give the same scores as their file, in every mode and executor."""

from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import awkward as ak
import numpy as np
import pytest
import uproot

import jettag
from jettag import JettagError
from tests.reading import samples
from tests.tagging.untrained import build_untrained_tagger

nanoevents = pytest.importorskip("coffea.nanoevents")
processor = pytest.importorskip("coffea.processor")
pytestmark = pytest.mark.filterwarnings("ignore:Missing cross-reference")

MIN_DASK_AWKWARD_VERSION = "2025.9"  # required by coffea
MODES = ["eager", "virtual", "dask"]
JETS_PER_EVENT = [2, 0, 1, 3, 2, 1, 3]
UNUSED_BRANCHES = {"Muon_pt", "PFCands_trkChi2", "FatJet_tau4"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    jets = samples.load_sample_jets(sum(JETS_PER_EVENT))
    rng = np.random.default_rng(0)
    kinematics = jets.kinematics()
    event = np.repeat(np.arange(len(JETS_PER_EVENT)), JETS_PER_EVENT)
    sizes = np.bincount(event, jets.counts).astype(int)
    jet_fields = {name: kinematics[f"jet_{name}"] for name in ("pt", "eta", "phi", "mass")}
    jet_fields |= {
        "msoftdrop": 0.9 * jet_fields["mass"],
        "tau4": rng.random(len(jets)),
        "rawFactor": np.zeros(len(jets)),
    }
    polar = samples.to_polar(jets)
    candidates = {name: polar[name] for name in ("pt", "eta", "phi")}
    candidates |= {
        name: np.full(len(jets.p4), values)
        for name, values in {"mass": 0.0, "puppiWeight": 1.0, "trkChi2": 1.0}.items()
    }
    candidates |= {"pdgId": np.full(len(jets.p4), 211), "charge": np.ones(len(jets.p4), int)}
    links = {
        "jetIdx": np.repeat(np.concatenate([np.arange(count) for count in JETS_PER_EVENT]), jets.counts),
        "pFCandsIdx": np.concatenate([np.arange(size) for size in sizes]),
    }

    def build_collection(fields, counts):
        dtypes = {"f": np.float32, "i": np.int32}
        return ak.unflatten(
            ak.zip({key: values.astype(dtypes[values.dtype.kind]) for key, values in fields.items()}), counts
        )

    branches = dict.fromkeys(["run", "luminosityBlock", "event"], np.arange(len(JETS_PER_EVENT))) | {
        "FatJet": build_collection(jet_fields, JETS_PER_EVENT),
        "Muon": build_collection(
            {name: jet_fields[name] for name in ("pt", "eta", "phi", "mass")}, JETS_PER_EVENT
        ),
        "PFCands": build_collection(candidates, sizes),
        "FatJetPFCands": build_collection(links, sizes),
    }
    path = tmp_path_factory.mktemp("nano") / "pfnano.root"
    with uproot.recreate(path) as file:
        file.mktree(
            "Events", {name: ak.Array(branch).type.content for name, branch in branches.items()}
        ).extend(branches)
    return str(path)


@pytest.fixture(scope="module")
def tagger():
    features = {"jet_features": {"FatJet_msoftdrop": {"center": 100, "scale": 50}}}
    return build_untrained_tagger(preprocessing=features, targets={"mass": "FatJet_mass"})


@pytest.fixture(scope="module")
def expected(tagger, path):
    scores = tagger.score(path)
    assert np.diff(np.sort(scores)).min() > 1e-5  # distinct scores expose any mismatched jet
    return ak.unflatten(scores, JETS_PER_EVENT)


def open_events(path, mode, schema=nanoevents.PFNanoAODSchema, **options):
    if mode == "dask":
        pytest.importorskip("dask_awkward", minversion=MIN_DASK_AWKWARD_VERSION)
    factory = nanoevents.NanoEventsFactory.from_root(
        {path: "Events"}, schemaclass=schema, mode=mode, **options
    )
    return factory.events()


def compute_if_lazy(array):
    return array.compute(scheduler="sync") if hasattr(array, "compute") else array


def assert_scores_equal(actual, expected):
    assert ak.almost_equal(compute_if_lazy(actual), expected, rtol=0, atol=2e-6, check_parameters=False)


@pytest.mark.parametrize("mode", MODES)
def test_score_of_any_selection_keeps_its_shape(path, tagger, expected, mode):
    events = open_events(path, mode)
    jets = events.FatJet
    mass = compute_if_lazy(events.FatJet.mass)
    assert_scores_equal(tagger.score(jets), expected)
    assert_scores_equal(tagger.score(jets[jets.mass > 100]), expected[mass > 100])
    assert_scores_equal(tagger.score(events[events.event > 2].FatJet[:, ::-1]), expected[3:, ::-1])
    assert_scores_equal(tagger.score(ak.firsts(jets)), ak.firsts(expected))
    assert_scores_equal(tagger.score(ak.with_field(jets, 1.1 * jets.pt, "pt")), expected)
    assert ak.to_list(compute_if_lazy(tagger.score(jets[jets.mass < 0]))) == [[]] * len(JETS_PER_EVENT)
    assert compute_if_lazy(tagger.outputs(jets)).fields == ["score", "logit", "pred_mass", "pred_mass_sigma"]


def test_score_of_modified_jets_uses_corrections_or_raises(path, tagger, expected):
    events = open_events(path, "virtual")
    heavier = ak.with_field(events.FatJet, events.FatJet.msoftdrop + 50, "msoftdrop")
    assert ak.min(abs(tagger.score(heavier) - expected)) > 1e-5
    with pytest.raises(JettagError, match=r"not in events\.FatJet"):
        tagger.score(ak.with_field(events.FatJet, -events.FatJet.eta, "eta"))
    events["FatJet"] = events.FatJet[:, ::-1]
    with pytest.raises(JettagError):
        tagger.score(events.FatJet)


@pytest.mark.parametrize("mode", ["eager", "virtual"])
def test_read_jets_of_selection_gives_its_jets_and_fields(path, mode):
    events = open_events(path, mode)
    jets = ak.with_field(events.FatJet, 1 * (events.FatJet.tau4 > 0.5), "label")
    is_heavy = jets.mass > 100
    actual = jettag.read_jets(jets[is_heavy], keep=["FatJet_tau4"])
    samples.assert_same_jets(actual, jettag.read_jets(path)[ak.to_numpy(ak.flatten(is_heavy))])
    np.testing.assert_array_equal(actual.labels, ak.flatten(jets[is_heavy].label))
    np.testing.assert_array_equal(actual.columns["FatJet_tau4"], ak.flatten(jets[is_heavy].tau4))
    samples.assert_same_jets(jettag.read_jets(events), jettag.read_jets(path))
    with pytest.raises(JettagError, match="not in the order"):
        jettag.read_jets(jets[:, ::-1])


def test_train_on_collection_matches_its_file(path, tmp_path):
    jets = open_events(path, "virtual").FatJet
    jets = ak.with_field(jets, 1 * (jets.mass > 100), "label")
    leading, others = jets[:, :1], jets[:, 1:]
    overrides = {"data.train": leading, "data.val": others, "train.batch_size": 2}
    jettag.train("top-reln-plus-tiny", samples.TINY_OVERRIDES | overrides, out=tmp_path / "run")
    tagger = jettag.load(tmp_path / "run")
    np.testing.assert_allclose(ak.flatten(tagger.score(jets)), tagger.score(path), atol=1e-6)


def test_score_of_lazy_events_reads_only_required_branches(path, tagger):
    dask_awkward = pytest.importorskip("dask_awkward")

    log = []
    tagger.score(open_events(path, "virtual", access_log=log).FatJet)
    (planned,) = dask_awkward.necessary_columns(tagger.score(open_events(path, "dask").FatJet)).values()
    for branches in ({access.branch for access in log}, set(planned)):
        assert {"PFCands_pt", "FatJet_msoftdrop"} <= branches
        assert not branches & UNUSED_BRANCHES


@pytest.mark.parametrize("name", ["cms_pfnano.root", "cms_nanoaod_v15.root"])
def test_score_of_cms_events_matches_file(reference, name):
    tagger = jettag.load("top-reln-plus")
    path = str(reference / name)
    with pytest.warns(UserWarning, match="pT range"):
        scores = tagger.score(open_events(path, "virtual", nanoevents.NanoAODSchema).FatJet)
        np.testing.assert_allclose(ak.flatten(scores), tagger.score(path), atol=1e-6)


@pytest.mark.parametrize("executor", ["futures", "dask"])
def test_score_in_processor_on_two_workers_matches_file(path, tagger, expected, executor):
    class ScoringProcessor(processor.ProcessorABC):
        def process(self, events):
            return dict(zip(events.event.tolist(), tagger.score(events.FatJet).tolist(), strict=True))

        def postprocess(self, accumulator):
            return accumulator

    def assert_executor_scores(executor):
        runner = processor.Runner(executor, schema=nanoevents.PFNanoAODSchema, chunksize=2)
        actual = runner({"jets": [path]}, ScoringProcessor(), treename="Events")
        assert_scores_equal(ak.Array([actual[event] for event in sorted(actual)]), expected)

    if executor == "futures":
        assert_executor_scores(processor.FuturesExecutor(workers=2, status=False))
        return
    distributed = pytest.importorskip("distributed")
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options)
    try:
        with cluster.get_client() as client:
            assert_executor_scores(processor.DaskExecutor(client=client, status=False))
            if version("dask-awkward") >= MIN_DASK_AWKWARD_VERSION:
                assert_scores_equal(
                    tagger.score(open_events(path, "dask", steps_per_file=3).FatJet).compute(), expected
                )
    finally:
        with suppress(TimeoutError):  # on a busy machine the workers are killed before they exit
            cluster.close()


@pytest.mark.parametrize("mode", MODES)
def test_score_with_jet_scale_equals_score_of_scaled_constituents(path, tagger, expected, mode):
    jets = open_events(path, mode).FatJet
    varied = ak.with_field(jets, 1 + 0.2 * jets.tau4, "jes")[jets.mass > 100]
    actual = ak.flatten(compute_if_lazy(tagger.score(varied, columns={"jet_scale": "jes"})))
    stored = jettag.read_jets(path, keep=["FatJet_tau4", "FatJet_mass", "FatJet_msoftdrop"])
    factors = 1 + 0.2 * stored.columns["FatJet_tau4"].repeat(stored.counts)
    is_selected = stored.columns["FatJet_mass"] > 100
    scaled = replace(stored, p4=stored.p4 * factors[:, None])[is_selected]
    np.testing.assert_allclose(actual, tagger.score(scaled), atol=2e-6)
    assert np.abs(actual - ak.flatten(expected)[is_selected]).to_numpy().max() > 1e-4
