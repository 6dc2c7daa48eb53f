"""Jets, their preprocessing, and their conversion to graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import jettag
from jettag import Jets
from jettag.data.batching import count_pairs
from jettag.data.graphs import JetGraphs, to_graphs
from jettag.data.preprocessing import Feature, Preprocessing
from tests.reading.samples import PION_MASS, assign_pion_masses, load_sample_jets


def test_to_graphs_default_gives_two_beams_then_massless_constituents():
    graphs = to_graphs(Jets(np.float32([[9, 3, 0, 4], [1, 0, 0, -2]]), np.array([0, 2])))
    expected = [[2**0.5, 0, 0, 1], [2**0.5, 0, 0, -1], [5, 3, 0, 4], [2, 0, 0, -2]]
    assert graphs.p4.tolist() == expected
    torch.testing.assert_close(graphs.x, torch.tensor([[0, np.log(2)]] * 2 + [[0, 0]] * 2).float())
    assert graphs.edge_index is None


def test_to_graphs_with_edges_connects_all_ordered_pairs():
    graphs = to_graphs(load_sample_jets(4), edges=True)
    expected = (graphs.batch[:, None] == graphs.batch) & ~torch.eye(graphs.num_nodes, dtype=torch.bool)
    assert torch.equal(graphs.edge_index.flip(0), expected.nonzero().T)
    assert graphs.num_edges == count_pairs(load_sample_jets(4).counts).sum()


def test_jet_graphs_in_pyg_loader_match_to_graphs():
    jets = replace(load_sample_jets(5), weights=np.arange(5.0))
    preprocessing = Preprocessing(features={"pid": Feature(transform="pdg_id")})
    loaded = next(iter(DataLoader(JetGraphs(jets, preprocessing, edges=True), batch_size=5)))
    direct = to_graphs(jets, preprocessing, edges=True)
    assert set(loaded.keys()) == set(direct.keys())
    assert all(torch.equal(loaded[name], direct[name]) for name in direct.keys())  # noqa: SIM118


@given(st.lists(st.integers(0, 22)))
def test_jets_take_any_indices_matches_padded_array(indices):
    jets = load_sample_jets()
    indices = np.array(indices, int)
    np.testing.assert_array_equal(jets.take(indices).padded(200), jets.padded(200)[indices])
    np.testing.assert_array_equal(Jets.concatenate([jets[:0], jets[indices]]).labels, jets.labels[indices])


def test_transform_momenta_each_mode_gives_expected_masses():
    jets = load_sample_jets()
    pions = assign_pion_masses(load_sample_jets())
    assert torch.equal(to_graphs(jets).p4, to_graphs(pions).p4)
    soft = jets.p4[:, 0] < 10
    assert Preprocessing(masses="keep").transform_momenta(pions.p4)[1][soft] == pytest.approx(
        np.log1p(PION_MASS), rel=1e-3
    )
    lorentznet = Preprocessing(masses="lorentznet")
    np.testing.assert_array_equal(lorentznet.transform_momenta(jets.p4)[0], jets.p4)
    p4, mass = lorentznet.transform_momenta(pions.p4)
    np.testing.assert_array_equal(p4, p4.astype(np.float32))
    assert 0 < mass[soft].max() < 0.01


def test_feature_encode_extreme_values_are_clipped_or_zeroed():
    feature = Feature(transform="log", clip=2).fit_statistics(np.array([np.e - 1, 1 - np.e, np.nan]))
    encoded = feature.encode(np.array([np.e - 1, -1e9, np.nan, np.inf]))
    np.testing.assert_allclose(encoded[:, 0], [1, -2, 0, 0])
    flags = Feature(transform="pdg_id").encode(np.array([-11, 2212, 3122]))
    assert flags[:, :-1].argmax(1).tolist() == [0, 7, 8]
    assert flags[:, -1].tolist() == [-1, 1, 1]


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.int64, np.float64])
def test_feature_encode_any_dtype_gives_same_scalars(dtype):
    feature = Feature(transform="log", center=0.3, scale=0.07, clip=(-1, 9))
    values = np.float32([0, 1])
    np.testing.assert_array_equal(feature.encode(values.astype(dtype)), feature.encode(values))
    np.testing.assert_allclose(feature.encode(values)[:, 0], [-1, (np.log(2) - 0.3) / 0.07], rtol=1e-6)


def test_to_graphs_indexed_batch_matches_single_graphs():
    batch = to_graphs(load_sample_jets(4), edges=True)
    singles = JetGraphs(load_sample_jets(4), edges=True)
    for actual, expected in zip([batch[0], *batch.to_data_list()[1:]], singles, strict=True):
        torch.testing.assert_close(actual.to_dict(), expected.to_dict())


def test_to_graphs_min_pt_keeps_hardest_constituent():
    jets = Jets(
        np.float32([[5, 3, 4, 0], [9, 0.3, 0, 9], [1, 0.1, 0, 1], [1, 0, 0.2, 1]]), np.array([0, 2, 4])
    )
    graphs = to_graphs(jets, Preprocessing(min_pt=1))
    assert graphs.ptr.tolist() == [0, 3, 6]
    np.testing.assert_array_equal(graphs.p4[[2, 5], 1:], jets.p4[[0, 3], 1:])


@pytest.mark.parametrize("name", ["top-reln", "top-reln-plus"])
def test_network_malformed_graph_raises(write_random_model, name):
    network = jettag.load(write_random_model(name)).network
    graphs = to_graphs(load_sample_jets(3), edges=True)
    torch.testing.assert_close(network(graphs)[:1], network(graphs[0]), atol=1e-4, rtol=1e-4)
    with pytest.raises(jettag.JettagError, match="two beams"):
        network(Data(p4=graphs[0].p4[2:], x=graphs[0].x[2:]))
    graphs.edge_index = graphs.edge_index[:, ::2]
    with pytest.raises(jettag.JettagError, match="edge_index"):
        network(graphs)


@pytest.mark.parametrize("name", ["top-reln", "top-reln-plus"])
def test_network_gradient_to_momenta_matches_finite_difference(write_random_model, name):
    network = jettag.load(write_random_model(name)).network
    graphs = to_graphs(load_sample_jets(2))
    (gradient,) = torch.autograd.grad(
        network(graphs.update({"p4": graphs.p4.requires_grad_()})).sum(), graphs.p4
    )
    direction = (graphs.p4 * (graphs.x[:, 1:] == 0) * torch.linspace(0, 1, len(gradient))[:, None]).detach()
    outputs = [
        network.double()({**graphs.to_dict(), "p4": graphs.p4 + epsilon * direction}).sum()
        for epsilon in (1e-6, -1e-6)
    ]
    assert (gradient * direction).sum().item() == pytest.approx(
        (outputs[0] - outputs[1]).item() / 2e-6, rel=0.02
    )
