"""Labels and weights are interpreted for each file, and matched to the classes of a model."""

import numpy as np
import pytest

import jettag
from jettag import Jets, JettagError
from jettag.data.classes import JETCLASS_CLASSES, find_class, get_background_index, sort_background_first
from jettag.reading.column_mapping import parse_column_mapping
from jettag.reading.options import ReadOptions
from jettag.reading.reader import open_files
from tests.reading import samples
from tests.reading.samples import load_sample_jets, write_layout


def read_for_model(files, classes=("qcd", "top"), saved_mapping=None, labelled=True, **columns):
    options = ReadOptions(
        parse_column_mapping(columns),
        parse_column_mapping(saved_mapping),
        classes=classes,
        labelled=labelled,
        classes_from_model=True,
    )
    return Jets.concatenate(
        [chunk.jets for file in open_files(files, options) for chunk in file.iter_chunks()]
    )


@pytest.mark.parametrize("name", ["table.h5", "atlas.h5", "jetclass.root"])
def test_labels_named_by_layout_match_tbqq_not_w(tmp_path, name):
    path = write_layout(tmp_path, name, jets := load_sample_jets(60))
    np.testing.assert_array_equal(read_for_model(path, JETCLASS_CLASSES).labels, 8 * jets.labels)
    np.testing.assert_array_equal(read_for_model(path, ("top", "qcd")).labels, 1 - jets.labels)
    if "jetclass" in name:
        np.testing.assert_array_equal(read_for_model(path, ("qcd", "w")).labels, -jets.labels)
    else:
        np.testing.assert_array_equal(read_for_model(path, ("light", "heavy")).labels, jets.labels)
        with pytest.raises(JettagError, match="its classes are qcd, top, but qcd, w are needed"):
            read_for_model(path, ("qcd", "w"))


@pytest.mark.parametrize("name", ["table.h5", "weaver.parquet"])
def test_labels_w_jets_in_top_layout_match_w_by_name(tmp_path, name):
    path = write_layout(tmp_path, name, jets := load_sample_jets(60))
    np.testing.assert_array_equal(jettag.read_jets(path, classes=["qcd", "w"]).labels, jets.labels)
    named = read_for_model(path, JETCLASS_CLASSES, label_names=["qcd", "w"])
    np.testing.assert_array_equal(named.labels, 7 * jets.labels)


@pytest.mark.parametrize("name", ["weaver.parquet", "pelican.h5"])
@pytest.mark.parametrize("classes", [JETCLASS_CLASSES, ("top", "qcd"), ("qcd", "w", "top")])
def test_labels_unnamed_with_top_masses_require_label_names(tmp_path, name, classes):
    path = write_layout(tmp_path, name, jets := load_sample_jets(60))
    with pytest.raises(JettagError, match="label_names"):
        read_for_model(path, classes)
    expected = np.array([find_class("qcd", classes), find_class("top", classes)])[jets.labels]
    np.testing.assert_array_equal(read_for_model(path, classes, label_names=["qcd", "top"]).labels, expected)


def test_labels_ambiguous_for_jetclass_require_label_names():
    columns = samples.build_weaver_columns(load_sample_jets(60))
    with pytest.raises(JettagError, match="label_names"):
        read_for_model(columns, JETCLASS_CLASSES)
    assert read_for_model(columns, JETCLASS_CLASSES, labelled=False).labels is None
    np.testing.assert_array_equal(
        read_for_model(columns | {"label": np.arange(60) % 10}, JETCLASS_CLASSES).labels, np.arange(60) % 10
    )


def test_labels_quark_jets_do_not_match_top(tmp_path):
    path = write_layout(tmp_path, "energyflow.npz", jets := load_sample_jets(60))
    with pytest.raises(JettagError, match="its classes are gluon, quark"):
        read_for_model(path)
    assert (read_for_model(path, labelled=False).labels == -1).all()
    for classes, columns in (
        (("gluon", "quark"), {}),
        (("background", "signal"), {}),
        (("qcd", "top"), {"label_values": [0, 1]}),
    ):
        np.testing.assert_array_equal(read_for_model(path, classes, **columns).labels, jets.labels)


def test_saved_label_values_other_file_is_not_inverted(tmp_path):
    jets = load_sample_jets(60)
    standard = samples.build_weaver_columns(jets)
    inverted = standard | {"label": 1 - jets.labels}
    saved_mapping = open_files(inverted, ReadOptions(parse_column_mapping({"label_values": [1, 0]})))[
        0
    ].build_saved_mapping()
    named = write_layout(tmp_path, "table.h5", jets)
    np.testing.assert_array_equal(read_for_model(named, saved_mapping=saved_mapping).labels, jets.labels)
    with pytest.raises(JettagError, match=r"trained with label_values=\[1,0\]"):
        read_for_model(standard, saved_mapping=saved_mapping)
    assert read_for_model(standard, saved_mapping=saved_mapping, labelled=False).labels is None


@pytest.mark.parametrize("column", ["label", "flavour"])
def test_saved_label_values_file_with_same_codes_is_decoded(column):
    jets = load_sample_jets(60)
    saved_mapping = {"label": column, "label_values": [21, 6]}
    standard = samples.build_weaver_columns(jets)
    for columns in (standard, standard | {column: np.where(jets.labels, 6, 21)}):
        np.testing.assert_array_equal(
            read_for_model(columns, saved_mapping=saved_mapping).labels, jets.labels
        )


def test_saved_mapping_false_weight_or_label_is_dropped():
    columns = samples.build_weaver_columns(load_sample_jets()) | {"weight": np.arange(23.0), "w": np.ones(23)}
    actual = read_for_model(columns, saved_mapping={"weight": False, "label": False})
    np.testing.assert_array_equal(actual.weights, np.arange(23))
    np.testing.assert_array_equal(actual.labels, load_sample_jets().labels)
    assert (read_for_model(columns, saved_mapping={"weight": "w"}).weights == 1).all()
    assert (
        open_files(columns, ReadOptions(parse_column_mapping({"weight": False})))[0]
        .build_saved_mapping()
        .weight
        is None
    )


def test_labels_one_hot_subclasses_match_parent_class():
    columns = samples.build_weaver_columns(load_sample_jets())
    is_top = columns.pop("label") == 1
    is_odd = np.arange(23) % 2 == 1
    columns |= {
        "label_Top_bqq": is_top,
        "label_QCD_b": ~is_top & is_odd,
        "label_QCD_others": ~is_top & ~is_odd,
    }
    np.testing.assert_array_equal(jettag.read_jets(columns, classes=["qcd", "top"]).labels, is_top)


def test_background_index_known_name_takes_priority():
    assert [
        get_background_index(names)
        for names in (["Top", "QCD"], ["quark", "gluon"], ["a", "b"], ["gluon", "qcd"])
    ] == [1, 1, 0, 1]
    assert sort_background_first(["top", "w", "label_QCD", "top"]) == ("label_QCD", "top", "w")
