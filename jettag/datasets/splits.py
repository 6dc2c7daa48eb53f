"""The training, validation and test jets of a run."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from jettag.data.identity import is_among
from jettag.data.jets import EVENT_COLUMN, Jets
from jettag.datasets.cache import open_dataset
from jettag.datasets.config import SPLITS, DataConfig
from jettag.datasets.dataset import JetDataset
from jettag.datasets.shard import HASHES
from jettag.errors import JettagError
from jettag.io.sources import hash_signatures
from jettag.reading.options import ReadOptions
from jettag.reading.reader import JetFile, open_files
from jettag.runtime.distributed import DistributedContext

log = logging.getLogger(__name__)

FIT_SAMPLE_SIZE = 20_000  # jets from which the statistics of the inputs are computed
MIN_UNIQUE_FRACTION = 0.1  # of the training jets that must remain after duplicates are dropped


@dataclass(frozen=True)
class Split:
    """A subset of a dataset, with the weights that the loss uses."""

    name: str  # for messages
    dataset: JetDataset
    rows: np.ndarray
    dataset_weights: np.ndarray  # for every jet of the dataset, not only `rows`

    @property
    def labels(self) -> np.ndarray:
        return self.dataset.labels[self.rows]

    @property
    def weights(self) -> np.ndarray:
        return self.dataset_weights[self.rows]

    def read_array(self, name: str) -> np.ndarray:
        """As `JetDataset.read_array`, for the jets of this split."""
        return self.dataset.read_array(name)[self.rows]

    def select(self, dataset_mask: np.ndarray) -> Split:
        """Return the jets of this split for which `dataset_mask`, a mask of the whole dataset, is true."""
        return replace(self, rows=self.rows[dataset_mask[self.rows]])


class Splits:
    """Opens and checks all splits at once, so that a bad test file fails before training and not after it.

    `requested` has the expressions to read, and `train_columns` the per-jet ones that only the training files
    need. `dtype` is that of the stored momenta and features.
    """

    def __init__(
        self,
        config: DataConfig,
        requested: ReadOptions,
        dtype: type,
        ranks: DistributedContext,
        train_columns: Sequence[str] = (),
    ) -> None:
        self.config = config
        self.ranks = ranks
        self.datasets: dict[str, JetDataset] = {}  # by split; `val` only if it has its own files
        self.duplicate_counts: dict[str, int] = {}  # by pair of splits, such as "train and val"

        options = config.complete_read_options(requested)
        train_options = replace(options, keep=list(dict.fromkeys([*options.keep, *train_columns])))
        self.files = {  # all are opened before any is decoded, which is slow
            split: open_files(
                config.find_inputs(split),
                config.add_cuts(split, train_options if split == "train" else options),
            )
            for split in SPLITS
            if getattr(config, split)
        }
        self.file_signatures = {
            split: hash_signatures(file.source for file in files) for split, files in self.files.items()
        }
        train = self._open_split("train", dtype)
        val = self._open_split("val", dtype) if config.val else None
        is_unlabelled = not (requested.labelled or config.classes) and np.ptp(train.labels) == 0
        self.classes = () if is_unlabelled else tuple(options.classes) or self._infer_classes(train)
        if val is None:
            train, val = self._hold_out_validation(train)
        if config.flatten and len(train.rows):
            datasets = train.dataset, val.dataset
            train_weights, val_weights = config.flatten.compute_weights(datasets, train.rows)
            train = replace(train, dataset_weights=train_weights).select(train_weights != 0)
            val = replace(val, dataset_weights=val_weights)
        self._check_class_weights(train, val)
        pt = train.read_array("pt")
        self.pt_range = float(np.floor(pt.min())), float(np.ceil(pt.max()))

        if config.test:
            options = replace(config.add_cuts("test", options), classes=self.classes, pt_range=self.pt_range)
            self._test_options = replace(options, labelled=bool(self.classes))
            self.files["test"] = self.open_test_files(options.keep)
            self._check_labels(self._open_split("test", dtype=None))
        if config.drop_duplicates:
            train = self._drop_duplicates(train, val)
        self.fit_rows = train.rows  # equal for all folds, so that their models share one preprocessing
        if config.fold is not None:
            train = self._exclude_fold(train)
            val = self._exclude_fold(val)
        if EVENT_COLUMN in requested.keep:
            train.dataset.include_column(EVENT_COLUMN)
            val.dataset.include_column(EVENT_COLUMN)
        self._check_class_weights(train, val)
        self.train = self._normalise_class_weights(train)
        self.val = self._normalise_class_weights(val)

    def open_test_files(self, keep: Sequence[str]) -> list[JetFile]:
        """Open the files of `data.test`, with its cuts and weights, to read the per-jet columns `keep`."""
        return open_files(self.config.find_inputs("test"), replace(self._test_options, keep=keep))

    def read_fit_sample(self) -> Jets:
        """Return a fixed random sample of the training jets, for fitting the preprocessing."""
        sample_size = min(FIT_SAMPLE_SIZE, len(self.fit_rows))
        rows = np.random.default_rng(0).choice(self.fit_rows, sample_size, replace=False)
        return self.train.dataset.take(rows)

    def compute_fingerprint(self) -> dict[str, dict[str, object]]:
        """Return what identifies the data of a resumed run. Test jets count only as dropped duplicates."""
        exact = self.config.fingerprint == "sha256"
        names = [name for name in self.datasets if name != "test"]
        fingerprint = {name: self.datasets[name].compute_fingerprint(exact=exact) for name in names}
        # The datasets' fingerprints omit the event numbers, so a split that depends on those is hashed too.
        if self.config.fold is not None or (self.config.split_by == "event" and not self.config.val):
            fingerprint["split"] = {"sha256": hashlib.sha256(self.train.rows.data).hexdigest()}
        if dropped_count := self.duplicate_counts.get("train and test"):
            fingerprint["test"] = {"jets left out of training": dropped_count}
        return fingerprint

    def find_shared_files(self) -> dict[str, list[str]]:
        """Return the files that two splits both read, by pair of splits."""
        tables = {
            split: {
                (file.source.get_signature()[0], file.table_name): str(file.source)
                for file in files
                if not file.source.in_memory
            }
            for split, files in self.files.items()
        }
        shared_files = {}
        for first, second in combinations(tables, 2):
            if names := [name for location, name in tables[first].items() if location in tables[second]]:
                shared_files[f"{first} and {second}"] = names
        return shared_files

    def _open_split(self, split: str, dtype: type | None) -> Split:
        dataset = self.datasets[split] = open_dataset(self.files[split], dtype, self.ranks)
        name = self.config.describe_split(split)
        if not len(dataset):
            raise JettagError(f"{name}: has no jets to use: {dataset.cutflow}.")
        if self.ranks.is_main_process:
            log.info("data.%s: %s", split, dataset.cutflow)
        return Split(name, dataset, np.arange(len(dataset)), dataset.read_array("weights"))

    def _infer_classes(self, train: Split) -> tuple[str, ...]:
        class_count = max(2, int(train.labels.max()) + 1)
        names = self.files["train"][0].classes or ("background", "signal")
        return names if class_count == len(names) else tuple(map(str, range(class_count)))

    def _hold_out_validation(self, train: Split) -> tuple[Split, Split]:
        """Split `train` by group (event or jet), stratified by the label of each group's first jet."""
        fraction = self.config.val_fraction
        labels = train.labels
        first_rows = self._find_first_jets(train.dataset) if self.config.split_by == "event" else train.rows
        is_first = first_rows == train.rows
        rng = np.random.default_rng(self.config.split_seed)
        held_out = np.zeros(len(labels), bool)
        for label in np.unique(labels):
            rows = np.flatnonzero(is_first & (labels == label))
            held_out[rng.permutation(rows)[: round(len(rows) * fraction) or 1]] = True
        held_out = held_out[first_rows]
        if held_out.mean() > (1 + fraction) / 2 and not is_first.all():
            raise JettagError(
                f"{train.name}: has too few different values of `{self.config.event}` to split it by event. "
                "Give data.val, or set data.event to a number that differs between events."
            )
        val = replace(train.select(held_out), name=f"The validation part of {train.name}")
        return train.select(~held_out), val

    def _find_first_jets(self, dataset: JetDataset) -> np.ndarray:
        """Return, for each training jet, the row of the first jet of its event."""
        events = dataset.read_column(self.config.event)
        if self.config.event == EVENT_COLUMN:
            first_indices: dict[object, int] = {}  # several processes of a samples file may share a file
            for index, file in enumerate(self.files["train"]):
                if not file.has_event_numbers:  # they are row numbers, which repeat from file to file
                    start, stop = dataset.shard_offsets[index : index + 2]
                    events[start:stop] += (first_indices.setdefault(file.source.identity, index) + 1) << 40
        if (events[1:] > events[:-1]).all():  # one jet for each event, which needs no sorting
            return np.arange(len(events))
        _, first_rows, inverse = np.unique(events, return_index=True, return_inverse=True, equal_nan=False)
        return first_rows[inverse]

    def _exclude_fold(self, split: Split) -> Split:
        events = split.dataset.read_column(self.config.event)
        remaining = split.select(events.astype(np.int64) % (self.config.folds or 1) != self.config.fold)
        if not len(remaining.rows):
            raise JettagError(
                f"{split.name}: all its jets are in fold {self.config.fold}, so that fold's model has none. "
                "Give more jets, or another data.event."
            )
        return remaining

    def _drop_duplicates(self, train: Split, val: Split) -> Split:
        """Remove from `train` the jets that are also validation or test jets, and count all duplicates."""
        array_name = HASHES if self.config.duplicate_match == "leading" else "identity"
        train_hashes = train.dataset.read_array(array_name)
        original_count = len(train.rows)
        hashes = {"val": val.read_array(array_name)}
        counts = {}
        if "test" in self.datasets:
            hashes["test"] = self.datasets["test"].read_array(array_name)
            counts["val and test"] = int(is_among(hashes["val"], np.sort(hashes["test"], axis=None)).sum())
        for split, split_hashes in hashes.items():
            previous_count = len(train.rows)
            train = train.select(~is_among(train_hashes, np.sort(split_hashes, axis=None)))
            counts[f"train and {split}"] = previous_count - len(train.rows)
            if len(train.rows) < MIN_UNIQUE_FRACTION * original_count:
                raise JettagError(
                    f"{train.name}: only {len(train.rows):,} of its {original_count:,} jets are not in "
                    f"data.{split} too. Give other jets there, or omit data.{split}."
                )
        self.duplicate_counts = {pair: count for pair, count in counts.items() if count}
        for pair, count in self.duplicate_counts.items() if self.ranks.is_main_process else ():
            effect = "also select the best epoch" if pair == "val and test" else "are dropped from training"
            log.warning("%s have %s jets in common, which %s.", pair, f"{count:,}", effect)
        return train

    def _normalise_class_weights(self, split: Split) -> Split:
        """With class_shares=counts, scale the weights of each class to add up to its number of jets."""
        if self.config.flatten or self.config.class_shares == "weights" or not self.classes:
            return split
        weight_sums = np.bincount(split.labels, split.weights, len(self.classes))
        jet_counts = np.bincount(split.labels, minlength=len(self.classes))
        if (weight_sums == jet_counts).all():
            return split
        factors = jet_counts / np.where(jet_counts, weight_sums, 1)
        return replace(split, dataset_weights=split.dataset_weights * factors[split.dataset.labels])

    def _check_class_weights(self, train: Split, val: Split) -> None:
        """Require a positive total weight for every class in `train`, and for each that occurs in `val`."""
        for split, required in ((train, range(len(self.classes))), (val, np.unique(val.labels).tolist())):
            self._check_labels(split)
            weight_sums = np.bincount(split.labels, split.weights, len(self.classes))
            empty = [self.classes[label] for label in required if self.classes and weight_sums[label] <= 0]
            if empty or not split.weights.sum() > 0:
                subject = f"class `{empty[0]}` " if empty else ""
                raise JettagError(
                    f"{split.name}: {subject}has no jets left to use, or their total weight is not positive. "
                    "Check data.classes, data.columns.label_values and data.flatten."
                )

    def _check_labels(self, split: Split) -> None:
        if not self.classes:
            return
        max_label = split.dataset.labels.max()
        if max_label >= len(self.classes):
            raise JettagError(f"{split.name}: has the label {max_label}, which no training jet has.")
        if split.dataset.labels.min() == max_label:
            raise JettagError(
                f"{split.name}: holds a single class ({self.classes[max_label]}). "
                "It needs signal and background jets."
            )
