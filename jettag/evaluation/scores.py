"""A tagger's outputs on labelled jets, and the computation of their metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jettag.data.classes import get_background_index
from jettag.errors import JettagError
from jettag.evaluation.discriminant import BackgroundSpec, Discriminant, RateSpec, SignalSpec, parse_rates
from jettag.evaluation.formatting import format_rate
from jettag.evaluation.logits import clip_infinities, compute_log_sum_exp, detect_probabilities
from jettag.evaluation.metrics import (
    MISTAG_RATES,
    SIGNAL_EFFICIENCIES,
    BinaryMetrics,
    ConstituentMetrics,
    Metrics,
)
from jettag.evaluation.regression import Regressed
from jettag.evaluation.roc import Efficiency, Roc, count_effective_jets, restrict_metric
from jettag.evaluation.vertices import compute_vertex_metrics

if TYPE_CHECKING:
    import pandas

# The keys of `Scores.columns` that every tagger's scores have, and their names in `Jets.kinematics`.
KINEMATIC_KEYS = {"pt": "jet_pt", "eta": "jet_eta", "mass": "jet_mass", "multiplicity": "jet_nparticles"}
DEFAULT_CLASSES = ("background", "signal")
MIN_PASSING_JETS = 10  # effective background jets that a working point at a fixed mistag rate requires


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    """One tagger's outputs on labelled jets. Every array has a row for each jet.

    `labels` are indices into `classes`. `logits` are (jets, classes), or (jets, 0) for a pure regression. Two
    classes are stored with the background as class 0, and `logits` as signal minus background, (jets,).
    `probabilistic=False` declares that `logits` only rank the jets, and True that they are logits. By
    default, probabilities that are given instead are detected. `columns` has any of `pt`, `eta`, `mass`
    and `multiplicity`, and the kept expressions. `mistag` is a calibrated model's output, `targets` are the
    regressed quantities, and `constituents` has the scores of per-constituent targets. `name` identifies the
    jets in messages. `in_a_class` is the mask of a score file's rows that these jets are, if the other rows
    have no class. After `apply_discriminant`, `backgrounds` has the mask of each background class's jets.
    After `narrowed`, `unnarrowed` has the labels and logits of all classes. `vertices` has the result of
    `count_vertices` for each pair target.
    """

    labels: np.ndarray
    logits: np.ndarray
    weights: np.ndarray | None = None
    classes: Sequence[str] = ()
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    name: str = ""
    probabilistic: bool | None = None
    in_a_class: np.ndarray | None = None
    mistag: np.ndarray | None = None
    targets: Mapping[str, Regressed] = field(default_factory=dict)
    constituents: Mapping[str, Scores] = field(default_factory=dict)
    backgrounds: Mapping[str, np.ndarray] = field(default_factory=dict)
    unnarrowed: Scores | None = None
    vertices: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        labels = np.asarray(self.labels)
        logits = np.asarray(self.logits, float)
        weights = None if self.weights is None else np.asarray(self.weights, float)
        if self.probabilistic is None:
            logits, vars(self)["probabilistic"] = detect_probabilities(logits)
        if logits.ndim == 2 and logits.shape[1] in (1, 2):
            logits = logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits[:, 0]
        class_count = logits.shape[1] if logits.ndim == 2 else 2
        default_classes = DEFAULT_CLASSES if class_count == 2 else map(str, range(class_count))
        classes = tuple(self.classes) or tuple(default_classes)

        arrays = [logits, labels, *self.columns.values(), weights, self.mistag]
        arrays += [values for target in self.targets.values() for values in target]
        shapes = [np.shape(values) for values in arrays if values is not None]
        if logits.ndim not in (1, 2) or any(shape != logits.shape[:1] for shape in shapes[1:]):
            cause = "logits, labels, columns and weights need one row for each jet"
            raise self.make_error(f"{cause}, but their shapes are {', '.join(map(str, shapes))}.")
        if len(classes) != class_count:
            raise self.make_error(f"`classes` has {len(classes)} names, but `logits` are for {class_count}.")
        if class_count and (invalid := np.flatnonzero(~np.isin(labels, range(class_count)))).size:
            raise self.make_error(
                f"the label at index {invalid[0]} is {labels[invalid[0]]}. Labels must be integers from "
                f"0 ({classes[0]}) to {class_count - 1} ({classes[-1]})."
            )
        if weights is not None and (invalid := np.flatnonzero(~np.isfinite(weights))).size:
            index = invalid[0]
            raise self.make_error(f"the weight at index {index} is {weights[index]}. Weights must be finite.")

        if class_count == 2 and not self.backgrounds and get_background_index(classes) == 1:
            labels = labels == 0
            logits = -logits
            classes = classes[::-1]
        labels = labels.astype(np.min_scalar_type(class_count), copy=False)
        vars(self).update(labels=labels, logits=clip_infinities(logits), weights=weights, classes=classes)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"<Scores {self.name!r}: {len(self):,} jets, classes {', '.join(self.classes)}>"

    def make_error(self, message: str) -> JettagError:
        return JettagError(f"{self.name or 'Cannot evaluate'}: {message}")

    @property
    def background_index(self) -> int:
        return 0 if self.backgrounds else get_background_index(self.classes)

    @property
    def background_name(self) -> str:
        return self.classes[self.background_index]

    @property
    def is_usable(self) -> np.ndarray:
        missing = np.isnan(self.logits if self.classes else next(iter(self.targets.values())).predicted)
        return ~(missing.any(1) if missing.ndim == 2 else missing)

    @property
    def jet_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    def get_column(self, name: str) -> np.ndarray:
        """Return the values of `columns[name]`. `jet_pt` also finds `pt`, and so on for all kinematics."""
        if name not in self.columns:
            name = next((key for key, alias in KINEMATIC_KEYS.items() if alias == name), name)
        if name not in self.columns:
            available = ", ".join(self.columns) or "none"
            raise self.make_error(f"has no jet column `{name}`. It has: {available}. Add it to `keep`.")
        if np.asarray(self.columns[name]).dtype.kind not in "biuf":
            raise self.make_error(f"`{name}` is not numeric, so it has no bins. Choose another column.")
        return np.asarray(self.columns[name], float)

    def select(self, keep: np.ndarray) -> Scores:
        """Return the jets where the mask `keep` is true."""
        if keep.all():
            return self
        return replace(
            self,
            labels=self.labels[keep],
            logits=self.logits[keep],
            weights=None if self.weights is None else self.weights[keep],
            columns={key: values[keep] for key, values in self.columns.items()},
            in_a_class=None,
            mistag=None if self.mistag is None else self.mistag[keep],
            targets={name: target.select(keep) for name, target in self.targets.items()},
            constituents={},
            backgrounds={name: mask[keep] for name, mask in self.backgrounds.items()},
            unnarrowed=None if self.unnarrowed is None else self.unnarrowed.select(keep),
            vertices={name: counts[keep] for name, counts in self.vertices.items()},
        )

    def narrowed(self) -> Scores:
        """Drop the classes that have no jets, so that a ten-class model on top and QCD jets has two."""
        present = np.flatnonzero(np.bincount(self.labels))
        if not 2 <= len(present) < len(self.classes):
            return self
        labels = np.searchsorted(present, self.labels)
        classes = [self.classes[label] for label in present.tolist()]
        original = Scores(self.labels, self.logits, classes=self.classes, probabilistic=self.probabilistic)
        return replace(
            self, labels=labels, logits=self.logits[:, present], classes=classes, unnarrowed=original
        )

    def apply_discriminant(self, signal: SignalSpec = None, background: BackgroundSpec = None) -> Scores:
        """Return the jets of the named classes as two, with the logit ln(Σ p_signal / Σ f_k p_k).

        `signal` is a class or a list of them. `background` is too, or maps each class to its fraction f_k.
        A class without jets still contributes its probability.
        """
        full = self if self.unnarrowed is None else self.unnarrowed
        source = self.name or "Cannot evaluate"
        background = background or dict.fromkeys(self.classes[self.background_index :][:1], 1.0)
        discriminant = Discriminant.from_names(full.classes, signal, background, source)
        if not signal:  # as in `binary`, the default has only the classes that `narrowed` has kept
            signal = [name for index in discriminant.signal if (name := full.classes[index]) in self.classes]
            discriminant = Discriminant.from_names(full.classes, signal, background, source)
        logits = full.logits if full.logits.ndim == 2 else np.column_stack([np.zeros(len(self)), full.logits])
        scores = replace(
            self,
            labels=np.isin(full.labels, discriminant.signal),
            logits=discriminant.compute_logits(logits),
            classes=(discriminant.background_name, discriminant.signal_name),
            backgrounds={full.classes[index]: full.labels == index for index in discriminant.background},
            unnarrowed=None,
        )
        return replace(scores.select(discriminant.select_jets(full.labels)), constituents=self.constituents)

    def split_backgrounds(self) -> dict[str, Scores]:
        """After `apply_discriminant`, return the signal jets with those of each background that has any."""
        usable = self.select(self.is_usable)
        subsets = {}
        for name, mask in usable.backgrounds.items():
            if mask.any():
                subset = replace(usable, classes=(name, self.classes[1]), backgrounds={name: mask})
                subsets[name] = subset.select(mask | (usable.labels == 1))
        return subsets

    def to_pandas(self) -> "pandas.DataFrame":  # noqa: UP037, as `inspect.signature` would evaluate it
        """Return a DataFrame with a row for each jet: the columns of a score file, and `columns`."""
        import pandas

        columns: dict[str, Any] = {"label": self.labels} if self.classes else {}
        if self.logits.ndim == 2 and self.classes:
            scores = self.logits.T
            if self.probabilistic:
                scores = np.exp(scores - compute_log_sum_exp(self.logits))
            columns |= {f"score_{name}": values for name, values in zip(self.classes, scores, strict=True)}
        elif self.classes and self.probabilistic:
            with np.errstate(invalid="ignore"):
                columns |= {"score": np.exp(-np.logaddexp(0, -self.logits)), "logit": self.logits}
        elif self.classes:
            columns["score"] = self.logits
        for name, target in self.targets.items():
            columns |= dict(zip((f"true_{name}", f"pred_{name}", f"pred_{name}_sigma"), target, strict=True))
        columns |= {"mistag": self.mistag, "weight": self.weights, **self.columns}
        return pandas.DataFrame({name: values for name, values in columns.items() if values is not None})

    def present(self) -> list[int]:
        """Return the indices of the classes that have usable jets.

        Raises JettagError unless there are at least two, and each has a positive sum of weights.
        """
        if not self.classes:
            raise self.make_error("has regressed targets and no classes, so it has no cuts.")
        usable = self.is_usable
        present = np.flatnonzero(np.bincount(self.labels[usable])).tolist()
        if not present:
            raise self.make_error(f"none of its {len(self):,} jets has a usable score.")
        if len(present) == 1:
            name = self.classes[present[0]]
            raise self.make_error(f"holds a single class ({name}). Metrics need signal and background jets.")
        totals = np.bincount(self.labels[usable], self.jet_weights[usable])
        label = min(present, key=totals.__getitem__)
        if totals[label] <= 0:
            raise self.make_error(
                f"the weights of class {self.classes[label]} add up to {totals[label]:.3g}. "
                "Individual weights may be negative, but each class needs a positive sum."
            )
        return present

    def binary(self, signal: str | None = None) -> Scores:
        """Return the usable jets as two classes: the background, and the class `signal` or all others."""
        usable = self.select(self.is_usable)
        if self.logits.ndim == 1 and signal is None:
            return usable
        return replace(usable.apply_discriminant(signal), constituents={})

    def roc(self) -> Roc:
        """Return the ROC curve of all signal classes against the background."""
        binary = self.binary()
        binary.present()  # raises unless both classes have jets
        return Roc(binary.labels == 1, binary.logits, binary.weights, self.name)

    def losses(self) -> np.ndarray:
        """Return each jet's cross-entropy."""
        if self.logits.ndim == 1:
            return np.logaddexp(0, np.where(self.labels, -self.logits, self.logits))
        return compute_log_sum_exp(self.logits) - self.logits[np.arange(len(self)), self.labels]

    def predict_classes(self) -> np.ndarray:
        return (self.logits > 0).astype(int) if self.logits.ndim == 1 else self.logits.argmax(1)

    def confusion(self) -> np.ndarray:
        """Return the confusion matrix as sums of weights, indexed by (true class, predicted class)."""
        usable = self.select(self.is_usable)
        class_count = len(self.classes)
        cell_indices = usable.labels.astype(int) * class_count + usable.predict_classes()
        return np.bincount(cell_indices, usable.jet_weights, class_count**2).reshape(class_count, class_count)

    def metrics(self, efficiencies: RateSpec = (), mistag_rates: RateSpec = ()) -> Metrics:
        """Compute the metrics that `jettag eval` prints. With `targets`, jets of one class are enough.

        The signal `efficiencies` and the `mistag_rates` replace the default working points.
        """
        efficiencies = parse_rates(efficiencies, "efficiency") or SIGNAL_EFFICIENCIES
        mistag_rates = parse_rates(mistag_rates, "mistag rate")
        usable = self.select(self.is_usable)
        unusable_rows = np.flatnonzero(~self.is_usable)
        fields: dict[str, Any] = {}
        if not self.targets or (len(np.unique(usable.labels)) > 1 and self.classes):
            fields = usable._compute_scalar_metrics(self.present())
            fields |= usable._compute_cut_metrics(efficiencies, mistag_rates)
        if self.in_a_class is not None:
            unusable_rows = np.flatnonzero(self.in_a_class)[unusable_rows]
            fields["notes"] = {"in_no_class": int((~self.in_a_class).sum())}
        fields["targets"] = {name: target.metrics(self.weights) for name, target in self.targets.items()}
        fields["constituents"] = {
            name: scores._compute_constituent_metrics() for name, scores in self.constituents.items()
        }
        fields["vertices"] = {
            name: compute_vertex_metrics(counts, usable.jet_weights)
            for name, counts in usable.vertices.items()
        }
        first_unusable = int(unusable_rows[0]) if unusable_rows.size else None
        return Metrics(len(self), len(unusable_rows), first_unusable, **fields)

    def _compute_scalar_metrics(self, present: list[int]) -> dict[str, float | None]:
        loss = accuracy = auc = None
        if self.probabilistic and present:
            loss = float(np.average(self.losses(), weights=self.weights))
            accuracy = float(np.average(self.predict_classes() == self.labels, weights=self.weights))
        if len(present) > 1:
            auc = self._compute_pairwise_auc(present) if self.logits.ndim == 2 else self.roc().auc
        return {
            "auc": auc,
            "accuracy": accuracy and restrict_metric("accuracy", accuracy, self.weights, self.name),
            "loss": loss and restrict_metric("loss", loss, self.weights, self.name, np.inf),
        }

    def resolve_mistag_rates(self, rates: Sequence[float] = ()) -> list[float]:
        """Check that enough background jets pass each of `rates`, or return the defaults that qualify."""
        jet_count = count_effective_jets(self.jet_weights[self.labels == self.background_index])
        if rates and min(rates) * jet_count < MIN_PASSING_JETS:
            raise self.make_error(
                f"a mistag rate of {format_rate(min(rates))} needs {MIN_PASSING_JETS / min(rates):,.0f} "
                f"background jets, but the effective count is {jet_count:,.0f}. Give more jets."
            )
        return [rate for rate in rates or MISTAG_RATES if rate * jet_count >= MIN_PASSING_JETS]

    def _compute_cut_metrics(self, efficiencies: Sequence[float], rates: Sequence[float]) -> dict[str, Any]:
        indices = dict.fromkeys([self.background_index, *range(len(self.classes))])
        masks = {self.classes[index]: mask for index in indices if (mask := self.labels == index).any()}
        if self.background_name not in masks:
            return {}
        weights = self.jet_weights
        roc = self.roc()
        signals = list(masks)[1:] if self.logits.ndim == 2 else []
        fields: dict[str, Any] = {
            "rejection": self._compute_binary_metrics(efficiencies, roc=roc).rejection,
            "efficiency": {
                str(rate): roc.find_background_point(rate) for rate in self.resolve_mistag_rates(rates)
            },
            "per_class": {name: self.binary(name)._compute_binary_metrics(efficiencies) for name in signals},
            "backgrounds": {
                name: subset._compute_binary_metrics(efficiencies, counted_label=0)
                for name, subset in self.split_backgrounds().items()
            },
            "mistag": {},
        }
        if self.mistag is not None:
            for rate in rates or MISTAG_RATES:
                fields["mistag"][str(rate)] = {
                    name: Efficiency.from_mask(self.mistag[rows] < rate, weights[rows])
                    for name, rows in masks.items()
                }
        return fields

    def _compute_constituent_metrics(self) -> ConstituentMetrics:
        usable = self.select(self.is_usable)
        matrix = usable.confusion()
        present = np.flatnonzero(matrix.sum(1) > 0).tolist()
        recall = {
            self.classes[label]: restrict_metric(
                "recall", matrix[label, label] / matrix[label].sum(), usable.weights, self.name
            )
            for label in present
        }
        return ConstituentMetrics(len(usable), recall=recall, **usable._compute_scalar_metrics(present))

    def _compute_binary_metrics(
        self, efficiencies: Sequence[float], counted_label: int = 1, roc: Roc | None = None
    ) -> BinaryMetrics:
        roc = roc or self.roc()
        points = {str(efficiency): roc.find_signal_point(efficiency) for efficiency in efficiencies}
        return BinaryMetrics(int((self.labels == counted_label).sum()), roc.auc, points)

    def _compute_pairwise_auc(self, present: list[int]) -> float:
        """Return Hand and Till's mean AUC over ordered pairs of classes, which JetClass results quote."""
        normalizer = compute_log_sum_exp(self.logits) if self.probabilistic else np.zeros(len(self))
        class_rows = {label: np.flatnonzero(self.labels == label) for label in present}
        aucs = []
        for positive, negative in permutations(present, 2):
            rows = np.concatenate([class_rows[positive], class_rows[negative]])
            weights = None if self.weights is None else self.weights[rows]
            # Without rounding, the last bit of the normalizer would split tied probabilities.
            log_probabilities = (self.logits[rows, positive] - normalizer[rows]).round(13)
            aucs.append(Roc(self.labels[rows] == positive, log_probabilities, weights, self.name).auc)
        return float(np.mean(aucs))


def check_scores(scores: object) -> None:
    """Raise JettagError unless `scores` is a `Scores`. An array from `Tagger.score` has no labels."""
    if not isinstance(scores, Scores):
        raise JettagError(
            f"Expected `Scores`, which include the labels, but got {type(scores).__name__}. Use "
            "tagger.scores(FILES), read_scores(FILE) or Scores(labels, logits)."
        )


def classification_metrics(
    labels: ArrayLike,
    logits: ArrayLike,
    weights: ArrayLike | None = None,
    classes: Sequence[str] = (),
    source: str = "",
) -> Metrics:
    """Compute loss, accuracy, AUC and rejections from arrays, which have the shapes of those in `Scores`.

    `source` names the jets in error messages.
    """
    weights = None if weights is None else np.asarray(weights)
    return Scores(np.asarray(labels), np.asarray(logits), weights, classes, name=source).metrics()
