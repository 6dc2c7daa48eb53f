"""Record the domain of a model in training, and check the other jets and models of its run."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from jettag.data.jets import Jets
from jettag.datasets.dataset import JetDataset
from jettag.datasets.splits import Splits
from jettag.inference.domain import Domain, take_evenly
from jettag.inference.domain_check import MAX_BUFFERED_JETS, check_domain, get_clustering_radius
from jettag.inference.model_card import ModelCard
from jettag.inference.tagger import Tagger
from jettag.tagging.config import TaggingConfig

OVERRIDE = "allow_out_of_domain=true in the config"
MAX_CHECKED_TEST_FILES = 4


def record_domain(card: ModelCard, sample: Jets, radius: float | None = None) -> ModelCard:
    """Return `card` with the domain of `sample`, its training jets. `radius` is the jet radius, if known."""
    columns = [name for name in card.jet_columns if sample.columns[name].dtype.kind in "biuf"]
    domain = Domain.fit(sample, card.features, columns, card.collections, radius, card.pipeline.selection)
    if domain.selection:
        domain = domain.model_copy(update={"pt_range": card.pt_range})
    return card.model_copy(update={"domains": (domain,)})


def check_run_domains(
    config: TaggingConfig, card: ModelCard, teachers: Sequence[Tagger], splits: Splits
) -> None:
    """Raise if the run would apply its model or a teacher outside its domain. A start model is exempt."""
    if config.allow_out_of_domain:
        return
    train = splits.train
    for teacher in teachers:
        where = config.distil and config.distil.where
        rows = train.rows[train.dataset.columns[where][train.rows] > 0] if where else train.rows
        if len(rows):
            source = f"{train.name}, for the teacher {teacher.name}"
            radius = get_clustering_radius(splits.files["train"][0])
            check_domain(teacher.card, _read_sample(train.dataset, rows), source, radius, override=OVERRIDE)
    if config.data.val:
        check_domain(
            card, _read_sample(splits.val.dataset, splits.val.rows), splits.val.name, override=OVERRIDE
        )
    for file in splits.files.get("test", [])[:MAX_CHECKED_TEST_FILES]:  # their momenta are not cached
        with closing(file.iter_chunks()) as chunks:
            chunk = next(chunks)
        sample = take_evenly(chunk.jets, MAX_BUFFERED_JETS, chunk.passes_cuts & chunk.jets.usable)
        check_domain(card, sample, file.source, override=OVERRIDE)


def _read_sample(dataset: JetDataset, rows: np.ndarray) -> Jets:
    return dataset.take(rows[:: -(-len(rows) // MAX_BUFFERED_JETS)])
