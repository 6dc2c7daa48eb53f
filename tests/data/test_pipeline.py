"""The names in a model's expressions, and the pipelines of models from 0.2.0."""

import pytest

import jettag
from jettag import JettagError
from jettag.inference.model_card import ModelCard
from jettag.storage.migrations import migrate_header
from tests.tagging.untrained import build_untrained_tagger


def migrate_card(columns, features=None, own_mask=None):
    header = {
        "config": {"task": "tagging", "data": {"columns": {"mask": own_mask}}},
        "preprocessing": {"features": {name: {} for name in features or ()}},
        "columns": columns,
        "classes": ["qcd", "top"],
        "pt_range": [0, 1],
    }
    return ModelCard.model_validate(migrate_header("model", header, 2))


@pytest.mark.parametrize(
    ("mask", "own_mask", "expected_mask", "expected_cuts"),
    [
        ("(part_pt > 3) and (abs(q) > 0)", None, None, ["part_pt > 3", "abs(q) > 0"]),
        ("((valid) > 0) and (part_pt > 3)", "valid", "valid", ["part_pt > 3"]),
        ("(((part_pt > 3)) > 0) and (q != 0)", None, None, ["part_pt > 3", "q != 0"]),
        ("(a > 0) and (b > 0)", "(a > 0) and (b > 0)", "(a > 0) and (b > 0)", []),
        ("part_pt > 1", "part_pt > 1", None, ["(part_pt > 1) > 0"]),
    ],
)
def test_migration_splits_mask_into_cuts(mask, own_mask, expected_mask, expected_cuts):
    card = migrate_card({"mask": mask}, own_mask=own_mask)
    assert (card.columns.mask, card.preprocessing.cuts) == (expected_mask, expected_cuts)


def test_migration_computes_mapped_momenta_and_reads_special_names():
    columns = {"pt": "X[..., 0]", "eta": "X[..., 1]", "phi": "X[..., 2]", "units": "MeV"}
    columns["features"] = {"z": "part_pt / jet_pt", "q": "X[..., 3]"}
    card = migrate_card(columns, ["log(X[...,0])", "z * q", "abs(tracks/d0)"])
    assert card.features == ["q", "abs(tracks/d0)"]
    assert card.preprocessing.definitions["X[..., 0]"] == "part_pt / 0.001"


def test_scoring_with_alias_of_computed_name_raises():
    tagger = build_untrained_tagger(preprocessing={"features": {"part_deta": {}}})
    with pytest.raises(JettagError, match="computes `part_deta`"):
        tagger.score(jettag.read_jets("demo:test")[:2], columns={"features": {"part_deta": "0"}})
