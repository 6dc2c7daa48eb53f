"""The overlap of a run's validation and test jets with the training jets of its ancestors."""

import numpy as np

from jettag.datasets.shard import HASHES
from jettag.datasets.splits import Splits
from jettag.errors import JettagError
from jettag.inference.model_card import ModelCard

MAX_EXCLUDED_FRACTION = 0.5  # of the test jets
MAX_UNIDENTIFIED_FRACTION = 1e-3  # of the test jets, which a sampled record cannot exclude


def estimate_overlap(card: ModelCard, splits: Splits, split: str) -> np.ndarray:
    """As `ModelCard.estimate_overlap`, for the jets of `split`, which is `val` or `test`."""
    dataset = splits.val.dataset if split == "val" else splits.datasets[split]
    rows = splits.val.rows if split == "val" else slice(None)
    folds = card.folding.assign_folds(dataset.read_column(card.folding.event)[rows]) if card.folding else None
    return card.estimate_overlap_from_hashes(
        lambda: dataset.read_array(HASHES)[rows], lambda: dataset.read_array("identity")[rows], folds
    )


def check_test_jets(card: ModelCard, splits: Splits) -> None:
    """Refuse the test jets if those that the model of `card` was trained on cannot be excluded from them."""
    if "test" not in splits.datasets or not splits.config.excludes_training_jets:
        return
    multiplicities = estimate_overlap(card, splits, "test")
    test_count = len(multiplicities)
    overlap_count = min(round(multiplicities.sum()), test_count)
    unidentified_count = overlap_count - np.count_nonzero(multiplicities)
    labels = splits.datasets["test"].labels
    if (
        overlap_count > MAX_EXCLUDED_FRACTION * test_count
        or unidentified_count > MAX_UNIDENTIFIED_FRACTION * test_count
        or len(np.unique(labels[multiplicities == 0])) < len(np.unique(labels))
    ):
        count = f"about {overlap_count:,}" if unidentified_count else f"{overlap_count:,}"
        raise JettagError(
            f"{splits.config.describe_split('test')}: {count} of its {test_count:,} jets were used to train "
            "a model in start_from, streams or distil.teacher, so the test metrics would be biased. "
            "Give other jets, or omit data.test."
        )
