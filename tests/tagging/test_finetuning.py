"""Fine-tuning, ensembles and distillation."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import jettag
from jettag.config.schema import ComputeConfig
from jettag.data import keys
from jettag.data.batching import build_batch
from jettag.data.classes import JETCLASS_CLASSES
from jettag.data.preprocessing import Feature, Preprocessing
from jettag.datasets.cache import open_dataset
from jettag.errors import JettagError
from jettag.inference.model_card import TaggerFile, read_tagger
from jettag.inference.tagger import Tagger
from jettag.io.sources import find_sources
from jettag.reading.column_mapping import ColumnMapping
from jettag.reading.options import ReadOptions
from jettag.reading.reader import open_files
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.distillation import DistillationConfig
from jettag.tagging.finetuning import transfer_weights
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.muon import orthogonalise
from tests.reading import samples
from tests.tagging.runs import build_task, get_first_step
from tests.tagging.untrained import build_untrained_tagger

MODEL_OVERRIDES = {"model.width": 32, "model.blocks": 1}
RUN_OVERRIDES = {"data.train": "demo:val", "train.epochs": 1, "train.batch_size": 32}
JETS = jettag.read_jets("demo:test", features=["pid", "charge"])[:200]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """Two kinds of network on the same jets, and a third model that reads the charge."""
    directory = tmp_path_factory.mktemp("trained")
    charge = {"preprocessing.features": {"charge": {}}}
    jettag.train(
        "top-reln-plus", MODEL_OVERRIDES | RUN_OVERRIDES | {"train.epochs": 4}, out=directory / "plus"
    )
    jettag.train("top-reln", MODEL_OVERRIDES | RUN_OVERRIDES, out=directory / "paper")
    jettag.train("top-reln", MODEL_OVERRIDES | RUN_OVERRIDES | charge, out=directory / "charge")
    return directory


@pytest.mark.parametrize("name", ["plus", "paper", "charge"])
def test_transfer_weights_new_features_and_classes_keep_logits(runs_directory, name):
    start = read_tagger(runs_directory / name)
    features = {"pid": Feature(transform="pdg_id"), "charge": Feature()}
    preprocessing = Preprocessing(features=features).inherit_statistics(start.card.preprocessing)
    card = start.card.model_copy(update={"preprocessing": preprocessing, "classes": ("QCD", "Hbb", "Tbqq")})
    network = start.config.build(preprocessing.scalar_count, 3)
    transfer_weights(start, network, card)
    expected = start.network.eval()(build_batch(JETS, start.card.preprocessing))
    actual = network.eval()(build_batch(JETS, preprocessing))
    torch.testing.assert_close(actual[:, [0, 2]], expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(actual[:, 1], actual[:, 2])


def test_fine_tuning_result_is_independent_of_start_file(runs_directory, tmp_path):
    start = tmp_path / "start.safetensors"
    start.write_bytes((runs_directory / "plus/model.safetensors").read_bytes())
    overrides = {"start_from": str(start), "train.learning_rate": 1e-6}
    jettag.train(
        "fine-tune",
        RUN_OVERRIDES | overrides | {"preprocessing.features": {"charge": {}}},
        out=tmp_path / "run",
    )
    start.unlink()
    tuned = jettag.load(tmp_path / "run")
    assert list(tuned.card.preprocessing.features) == ["charge"]
    assert 0 < np.abs(tuned.logits(JETS) - jettag.load(runs_directory / "plus").logits(JETS)).max() < 0.05


def test_load_config_explicit_model_inherits_preprocessing(runs_directory):
    config = load_config(
        "top-reln", MODEL_OVERRIDES | RUN_OVERRIDES | {"start_from": str(runs_directory / "charge")}
    )
    expected = read_tagger(runs_directory / "charge").card.preprocessing
    assert config.preprocessing.dump_encoding() == expected.dump_encoding()
    pretrained_settings = Preprocessing(features={"d0": Feature(center=1, scale=3, clip=2)})
    inherited = Preprocessing(features={"d0": Feature(scale=4)}).inherit_statistics(pretrained_settings)
    assert inherited.features["d0"] == Feature(center=1, scale=4, clip=2)


def test_fine_tuning_other_architecture_raises(runs_directory, tmp_path):
    with pytest.raises(JettagError, match=r"plus: is another network.*fine-tune"):
        jettag.train("top-reln", RUN_OVERRIDES | {"start_from": str(runs_directory / "plus")}, out=tmp_path)


def test_ensemble_averages_member_logits(runs_directory, tmp_path):
    members = [runs_directory / "plus", runs_directory / "paper"]
    output_path = tmp_path / "both.safetensors"
    jettag.ensemble(*members, out=output_path)
    expected = np.mean([jettag.load(member).logits(JETS) for member in members], axis=0)
    for pairs in ("fused", "dense"):
        np.testing.assert_allclose(jettag.load(output_path, pairs=pairs).logits(JETS), expected, atol=1e-4)
    with pytest.raises(JettagError, match="exists already"):
        jettag.ensemble(*members, out=output_path)
    with pytest.raises(JettagError, match="charge: reads the features"):
        jettag.ensemble(*members, runs_directory / "charge", out=tmp_path / "other.safetensors")


def test_distillation_noisy_labels_learns_from_teacher(runs_directory, tmp_path):
    table = pq.read_table(find_sources("demo:val")[0].data)
    noise = np.random.default_rng(0).permutation(table["label"].to_numpy())
    pq.write_table(table.drop_columns("label").append_column("label", [noise]), tmp_path / "noise.parquet")
    overrides = (
        MODEL_OVERRIDES
        | RUN_OVERRIDES
        | {"data.train": tmp_path / "noise.parquet", "data.val": JETS, "train.epochs": 3}
    )
    student_overrides = overrides | {"distil.teacher": str(runs_directory / "plus"), "distil.share": 1}
    assert jettag.train("top-reln-plus", student_overrides, out=tmp_path / "student")["loss"] < 0.35
    assert jettag.train("top-reln-plus", overrides, out=tmp_path / "alone")["loss"] > 0.55


def test_distillation_teacher_without_class_raises(runs_directory):
    with pytest.raises(JettagError, match="has the classes qcd, top"):
        build_task({"distil.teacher": str(runs_directory / "plus")}, train="demo:val", classes=["qcd", "W"])


def test_distillation_heterogeneous_teachers_apply_where_selected(
    runs_directory, write_random_model, monkeypatch
):
    teachers = [write_random_model(classes=JETCLASS_CLASSES), runs_directory / "charge"]
    distil = {"teacher": list(map(str, teachers)), "where": "jet_pt > 600", "temperature": 2, "share": 0.8}
    task = build_task({"distil": distil, "augment.soft": 9}, train=JETS, classes=["qcd", "top"])
    ten_class_logits, binary_logits = (jettag.load(teacher).logits(JETS) for teacher in teachers)
    expected = np.where(
        JETS.kinematics()["jet_pt"] > 600,
        (ten_class_logits[:, 8] - ten_class_logits[:, 0] + binary_logits) / 2,
        np.nan,
    )
    np.testing.assert_allclose(np.diff(task.data.jet_arrays[keys.TEACHER_LOGITS])[:, 0], expected, atol=1e-4)
    assert not task.tagger.card.features

    batch = task.build_batch(get_first_step(task))
    logits = task.model.eval()(batch)
    teacher_logits = batch[keys.TEACHER_LOGITS]
    hard = -logits.log_softmax(1)[torch.arange(16), batch["y"]]
    soft = -((teacher_logits / 2).softmax(1) * (logits / 2).log_softmax(1)).sum(1)
    torch.testing.assert_close(
        task.compute_loss(batch), torch.where(soft.isnan(), hard, 0.2 * hard + 3.2 * soft).mean()
    )

    monkeypatch.setattr(Tagger, "_run_batch", None)  # another student finds their logits in the cache
    other = build_task(
        {"distil": distil, "preprocessing.features": {"pid": {}}}, train=JETS, classes=["qcd", "top"]
    )
    np.testing.assert_array_equal(
        other.data.jet_arrays[keys.TEACHER_LOGITS], task.data.jet_arrays[keys.TEACHER_LOGITS]
    )


def test_distillation_two_ranks_divide_chunks_and_match_one(monkeypatch):
    def gather_with_other_rank(ranks, value):
        if ranks.world_size == 1:
            return [value]
        values[ranks.rank] = value
        return [values[0], values[1]] if len(values) == 2 else [JettagError("rank 0 has not run"), value]

    def compute_logits(ranks):
        teacher = replace(build_untrained_tagger(), ranks=ranks)
        teacher.set_compute_config(ComputeConfig(precision="float32"))
        config = DistillationConfig(teacher="untrained")
        return config.compute_teacher_logits([teacher], dataset, teacher.classes)

    values = {}
    monkeypatch.setattr("jettag.datasets.dataset.CHUNK_SIZE", 5)
    dataset = open_dataset(open_files(JETS[:23], ReadOptions()), np.float32, DistributedContext())
    monkeypatch.setattr(DistributedContext, "all_gather", gather_with_other_rank)
    with pytest.raises(JettagError, match="rank 0"):
        compute_logits(DistributedContext(rank=1, world_size=2))
    actual = compute_logits(DistributedContext(rank=0, world_size=2))
    assert [len(values[rank]) for rank in range(2)] == [3, 2]
    expected = build_untrained_tagger().compute_outputs(JETS[:23])["logits"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_compute_teacher_logits_weights_models_and_columns_equally():
    dataset = open_dataset(open_files(JETS[:8], ReadOptions()), np.float32, DistributedContext())
    teacher = build_untrained_tagger()
    teacher.set_compute_config(ComputeConfig(precision="float32"))
    column_logits = np.log(np.full((8, 2), [0.9, 0.1], np.float32))
    config = DistillationConfig(teacher="untrained")
    actual = config.compute_teacher_logits([teacher, teacher], dataset, teacher.classes, [column_logits])
    expected = (2 * teacher.compute_outputs(JETS[:8])["logits"] + column_logits) / 3
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_fine_tuning_class_subset_is_matched_by_name(write_random_model):
    start = write_random_model("top-reln-plus", classes=JETCLASS_CLASSES)
    config = load_config("fine-tune", RUN_OVERRIDES | {"start_from": str(start)})
    tagger = TaggingTask(config, DistributedContext()).tagger
    ten_class_logits = jettag.load(start).logits(JETS)
    tagger.network.eval()
    np.testing.assert_allclose(
        tagger.logits(JETS), ten_class_logits[:, 8] - ten_class_logits[:, 0], atol=1e-4
    )


def test_fine_tuning_does_not_inherit_inverted_labels(tmp_path):
    jets = samples.load_sample_jets(400)
    run_overrides = MODEL_OVERRIDES | RUN_OVERRIDES | {"train.epochs": 3}
    inverted = samples.write_weaver(tmp_path / "inverted.parquet", replace(jets, labels=1 - jets.labels))
    jettag.train(
        "top-reln-plus",
        run_overrides | {"data.train": inverted, "data.columns.label_values": [1, 0]},
        out=tmp_path / "a",
    )
    overrides = {"start_from": str(tmp_path / "a"), "train.learning_rate": 1e-6}
    jettag.train("fine-tune", RUN_OVERRIDES | overrides, out=tmp_path / "b")
    scores = jettag.load(tmp_path / "b").score(JETS)
    assert scores[JETS.labels == 1].mean() > scores[JETS.labels == 0].mean() + 0.3


def test_orthogonalise_equalises_singular_values():
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, 32, 48, generator=generator), full_matrices=False)
    singular_values = left.mT @ orthogonalise(left * torch.logspace(0, -2, 32) @ right) @ right.mT
    diagonal = singular_values.diagonal(dim1=1, dim2=2)
    assert 0.65 < diagonal.min() < diagonal.max() < 1.25
    torch.testing.assert_close(singular_values, diagonal.diag_embed(), atol=1e-4, rtol=0)


def test_fine_tuning_reuses_saved_mapping_where_it_applies(tmp_path):
    jets = samples.load_sample_jets(200)
    columns = {
        f"c_{name}": samples.to_jagged(jets, values) for name, values in samples.to_polar(jets, 1000).items()
    }
    path = samples.write_tree(
        tmp_path / "mine.root", columns | {"label": jets.labels, "w": jets.labels + 1.0}
    )
    mapping = {"pt": "c_pt", "eta": "c_eta", "phi": "c_phi", "weight": "w", "units": "MeV"}
    jettag.train(
        "top-reln-plus",
        MODEL_OVERRIDES | RUN_OVERRIDES | {"data.train": path, "data.columns": mapping},
        out=tmp_path / "a",
    )
    for name, jets, expected_mapping in (("b", path, mapping), ("c", "demo:val", {})):
        overrides = {"data.train": jets, "start_from": str(tmp_path / "a")}
        jettag.train("fine-tune", RUN_OVERRIDES | overrides, out=tmp_path / name)
        assert read_tagger(tmp_path / name).card.columns == ColumnMapping(**expected_mapping)


@pytest.mark.parametrize("flipped", [False, True])
def test_linear_probe_fits_new_classes_before_training(tmp_path, flipped):
    jets = jettag.read_jets("demo:test")
    jets = replace(jets, labels=jets.labels ^ flipped)
    data = {"data.train": jets[:600], "data.val": jets[600:], "data.classes": ["this", "that"]}
    frozen_overrides = {"start_from": "top-reln-plus-tiny", "train.epochs": 1, "train.learning_rate": 1e-12}
    actual = jettag.train("fine-tune", data | frozen_overrides, out=tmp_path)
    assert actual["classes"] == ["this", "that"]
    assert (
        actual["loss"]
        < jettag.evaluate("top-reln-plus-tiny", jettag.read_jets("demo:test")[600:]).loss + 0.02
    )


def test_fine_tuning_reads_start_model_once(runs_directory, tmp_path, monkeypatch):
    read_names = []
    read = TaggerFile.read
    monkeypatch.setattr(TaggerFile, "read", lambda name: read_names.append(name) or read(name))
    start = str(runs_directory / "plus")
    jettag.train("fine-tune", RUN_OVERRIDES | {"start_from": start}, out=tmp_path)
    assert read_names == [start]
