"""The exact comparison of custom networks and losses, and losses in the `--network` file."""

import runpy
from functools import partial

import numpy as np
import pytest
import torch.nn.functional as F

import jettag
from jettag import JettagError
from jettag.runtime.code_description import describe_code
from jettag.storage.model_file import compute_checksum, read_model, write_model
from jettag.training.launch import check_config
from tests.reading.samples import load_sample_jets

NETWORK_CODE = """
import torch
from pooling.sums import pool_nodes

class Network(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.encoder = torch.nn.Linear(1, 6)
        self.head = torch.nn.Linear(6, outputs)

    def forward(self, batch):
        return self.head(pool_nodes(self.encoder(batch.p4[:, :1].log()).relu(), batch))
"""
POOLING_CODE = """
SCALE = 0.0200

def pool_nodes(nodes, batch):
    return SCALE * nodes.new_zeros(len(batch.ptr) - 1, nodes.shape[1]).index_add(0, batch.batch, nodes)
"""
LOSS_CODE = """
def compute_loss(outputs, batch):
    return (outputs["embedding"][:, 0] - batch["jet_nparticles / 50"]) ** 2 + 0 * outputs["logits"].sum(1)
"""
OVERRIDES = {"data.train": "demo:val", "train.epochs": 1, "train.batch_size": 32}
LOSS_OVERRIDES = OVERRIDES | {"loss_columns": ["jet_nparticles / 50"], "train.select": "loss"}


def write_files(directory, network=NETWORK_CODE, pooling=POOLING_CODE):
    (directory / "pooling").mkdir(exist_ok=True)
    (directory / "pooling/sums.py").write_text(pooling)
    (directory / "network.py").write_text(network)
    return directory / "network.py"


def compute_focal_loss(outputs, batch, gamma):
    losses = F.cross_entropy(outputs["logits"], batch["y"], reduction="none")
    return (1 - (-losses).exp()) ** gamma * losses


def test_load_with_edited_imported_module_raises_and_copy_in_run_loads(tmp_path):
    run = tmp_path / "run"
    train = partial(jettag.train, "top-reln-plus", OVERRIDES, out=run, network=write_files(tmp_path))
    metrics = train()
    file = write_files(tmp_path, "# A comment.\n" + NETWORK_CODE)
    assert train() == metrics
    expected = jettag.load(run, network=runpy.run_path(file)["Network"]).logits(load_sample_jets())

    write_files(tmp_path, pooling=POOLING_CODE.replace("0.0200", "0.0201"))
    with pytest.raises(JettagError, match="not the one that was trained"):
        jettag.load(run, network=file)
    with pytest.raises(JettagError, match="not the one that was trained"):
        jettag.load(run, network=runpy.run_path(file)["Network"])
    with pytest.raises(JettagError, match="different code"):
        train()
    (copy,) = run.glob("code-*/network.py")
    np.testing.assert_array_equal(jettag.load(run, network=copy).logits(load_sample_jets()), expected)

    weights, header = read_model(run)  # as 0.2.0 stored them, without a record of the code
    del weights["code_signature"]
    write_model(tmp_path / "old.safetensors", weights, header)
    tagger = jettag.load(tmp_path / "old.safetensors", network=copy)
    assert compute_checksum(tagger.network.state_dict()) == compute_checksum(weights)


@pytest.mark.parametrize("network_code", [NETWORK_CODE, ""], ids=["custom", "built-in"])
def test_train_with_loss_in_file_receives_embedding_and_columns(network_code, tmp_path):
    run = tmp_path / "run"
    file = write_files(tmp_path, network_code + LOSS_CODE)
    overrides = LOSS_OVERRIDES | ({} if network_code else {"model.width": 8, "model.blocks": 1})
    metrics = jettag.train("top-reln-plus", overrides | {"data.val": "demo:test"}, out=run, network=file)
    jets = jettag.read_jets("demo:test")

    write_files(tmp_path, network_code + LOSS_CODE.replace("** 2", "** 4"))
    embedding = jettag.load(run, network=file).outputs(jets, embedding=True)["embedding"]
    expected = np.mean((embedding[:, 0] - jets.counts / 50) ** 2)
    assert metrics["training"]["best"]["value"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(JettagError, match=r"code\.loss"):
        jettag.train(run / "run.json", out=run, network=file)
    with pytest.raises(JettagError, match="add it to `loss_columns`"):
        jettag.train("top-reln-plus", overrides | {"loss_columns": []}, out=tmp_path / "other", network=file)


def test_train_with_changed_loss_parameter_raises(tmp_path):
    overrides = OVERRIDES | {"model.width": 8, "model.blocks": 1}

    def train_with(gamma):
        loss = partial(compute_focal_loss, gamma=gamma)
        return jettag.train("top-reln-plus", overrides, out=tmp_path, loss=loss)

    assert train_with(2) == train_with(2)
    with pytest.raises(JettagError, match="different code"):
        train_with(1)


def test_describe_code_depends_on_closures_and_attributes():
    class Loss:
        def __init__(self, gamma):
            self.gamma = gamma

        def __call__(self, outputs, batch):
            return compute_focal_loss(outputs, batch, self.gamma)

    def build_closure(gamma):
        options = {"gamma": gamma}
        return lambda outputs, batch: compute_focal_loss(outputs, batch, **options)

    for build in (Loss, build_closure):
        assert describe_code(build(2)) == describe_code(build(2)) != describe_code(build(3))
        assert "cross_entropy" in describe_code(build(2))


def test_check_config_before_submitting_checks_loss_of_file(tmp_path):
    file = write_files(tmp_path, NETWORK_CODE + LOSS_CODE)
    check_config("top-reln-plus", LOSS_OVERRIDES, network=file)
    with pytest.raises(JettagError, match="excludes a custom loss"):
        check_config("top-reln-plus", OVERRIDES | {"distil.teacher": "top-reln"}, network=file)
    with pytest.raises(JettagError, match="needs a custom loss"):
        check_config("top-reln-plus", LOSS_OVERRIDES, network=write_files(tmp_path))
