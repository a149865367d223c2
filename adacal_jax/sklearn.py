"""A scikit-learn estimator that calibrates a classifier. It needs the extra `sklearn`."""

import dataclasses
import functools
import itertools
import numbers
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from adacal_jax import posthoc
from adacal_jax._io.copies import count_copies, first_copies, table_copies
from adacal_jax._io.extras import needs_extra
from adacal_jax.errors import UserError
from adacal_jax.predictions.checked import checked_weights

with needs_extra("sklearn", "scikit-learn"):
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
    from sklearn.frozen import FrozenEstimator
    from sklearn.model_selection import PredefinedSplit, StratifiedGroupKFold, check_cv
    from sklearn.svm import LinearSVC
    from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
    from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.parallel import Parallel, delayed
    from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

__all__ = ["CalibratedClassifier"]

Features = Any  # Whatever the wrapped classifier takes: an array, a sparse matrix, a DataFrame or texts.


def _slice_if_kernel(estimator: BaseEstimator, X: Features, train: np.ndarray) -> Features:
    """Keeps only the columns `train` of `X` if it is a precomputed kernel. Other features are unchanged.

    A kernel has one column per training row, so a classifier fitted on the rows `train` takes only those.
    """
    return _safe_indexing(X, train, axis=1) if get_tags(estimator).input_tags.pairwise else X


def _fit_clone(
    estimator: BaseEstimator, X: Features, y: np.ndarray, rows: np.ndarray, params: dict
) -> BaseEstimator:
    """Fits a clone of `estimator` on `rows`. Per-row `params`, such as sample weights, are sliced too."""

    def is_per_row(value: Any) -> bool:
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
        return shape[:1] == (len(y),)

    params = {
        name: _safe_indexing(value, rows) if is_per_row(value) else value for name, value in params.items()
    }
    return clone(estimator).fit(_slice_if_kernel(estimator, _safe_indexing(X, rows), rows), y[rows], **params)


def _duplicate_groups(X: Features) -> np.ndarray | None:
    """Returns `[N]` group IDs that duplicate rows share, or None if there are no duplicates."""
    if sparse.issparse(X):  # A row is identified by the columns and the values of its stored entries.
        csr = X.tocsr()
        spans = (slice(start, end) for start, end in itertools.pairwise(csr.indptr))
        groups = first_copies(np.append(csr.indices[span], csr.data[span]) for span in spans)
    elif (cells := np.asarray(X)).dtype.kind in "biuf":  # Booleans or numbers.
        groups = table_copies(cells.reshape(len(cells), -1))
    else:  # Texts or mixed types: number each column's distinct values.
        columns = cells.reshape(len(cells), -1).T
        codes = np.column_stack([pd.factorize(column.astype(str))[0] for column in columns])
        # A repeated text is always a copy, whereas rows of a table can repeat by chance.
        groups = first_copies(codes) if cells.ndim == 1 else table_copies(codes)
    return groups if count_copies(groups) else None


def _folds_of_copies(first_copy: np.ndarray, y: np.ndarray, num_folds: int) -> np.ndarray:
    """Returns each row's stratified fold, which it shares with the row `first_copy[row]`.

    `StratifiedGroupKFold` would do, but it loops in Python over the groups, which here are most of the rows.
    """
    originals, original_of_row, sizes = np.unique(first_copy, return_inverse=True, return_counts=True)
    # Deal the originals to the folds in turn, sorted by class and then by their number of copies.
    dealing_order = np.lexsort((sizes, np.unique(y[originals], return_inverse=True)[1]))
    folds = np.empty(len(originals), int)
    folds[dealing_order] = np.arange(len(originals)) % num_folds
    return folds[original_of_row]


def _scores(estimator: BaseEstimator, X: Features, classes: np.ndarray) -> np.ndarray:
    """Returns `predict_proba`, or else `decision_function`, with a column for each of `classes`.

    The result is `[N, K]`, except that a binary `decision_function` stays `[N]`.
    """
    has_probabilities = hasattr(estimator, "predict_proba")
    scores = np.asarray(
        estimator.predict_proba(X) if has_probabilities else estimator.decision_function(X), float
    )
    if np.array_equal(estimator.classes_, classes):
        return scores
    if scores.ndim == 1:  # The training fold had two classes, so there is one margin.
        scores = np.column_stack([-scores, scores])
    # A class that a training fold lacked gets the lowest score.
    lowest = np.zeros((len(scores), 1)) if has_probabilities else scores.min(1, keepdims=True)
    filled = lowest.repeat(len(classes), 1)
    # The classes that it knows keep their scores, in their columns of `classes`.
    filled[:, [classes.tolist().index(name) for name in estimator.classes_]] = scores
    return filled


def _margin_scale(margins: np.ndarray) -> float:
    """Returns the power of ten to divide margins by: a temperature cannot undo millions, or millionths."""
    typical = float(np.median(np.abs(margins)))
    return 10.0 ** round(np.log10(typical)) if typical > 0 and not 0.1 < typical < 30 else 1.0


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Calibrates a classifier's probabilities. It is a drop-in replacement for `CalibratedClassifierCV`.

    It fits one calibrator on the out-of-fold scores of all the rows, where scikit-learn fits one per fold.
    The scores are those of `predict_proba`, or of `decision_function` if the classifier has no probabilities.

    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> CalibratedClassifier(GaussianNB()).fit(X, y).predict_proba(X).shape
    (569, 2)

    Args:
      estimator: the classifier. Default: `LinearSVC`. Wrap one that is already fitted in `FrozenEstimator`,
        and call `fit` with rows that it was not trained on.
      method: a method of `posthoc.calibrate`. "sigmoid" means "platt". With more than two classes, "sigmoid"
        and "isotonic" are one-vs-rest.
      cv: the number of stratified folds, in which copies of a row share a fold; or any scikit-learn splitter
        or list of splits.
      n_jobs: the number of folds to fit in parallel.
      ensemble: average the calibrated probabilities of the folds' classifiers. If False, one classifier is
        refitted on all the rows, which is what an exported calibrator needs. "auto" is True, unless the
        classifier is frozen.

    Attributes:
      calibrator_: the fitted `posthoc.Calibrator`, which can be saved and exported.
      estimators_: the fitted classifiers: one per fold, or just one.
      classes_: the class labels, in the order of `predict_proba`'s columns.
    """

    def __init__(
        self,
        estimator: BaseEstimator | None = None,
        *,
        method: str = "auto",
        cv: object = 5,
        n_jobs: int | None = None,
        ensemble: bool | str = "auto",
    ):
        self.estimator = estimator
        self.method = method
        self.cv = cv
        self.n_jobs = n_jobs
        self.ensemble = ensemble

    def _classifier(self) -> BaseEstimator:
        return LinearSVC(random_state=0) if self.estimator is None else self.estimator

    def __sklearn_tags__(self) -> Tags:
        return dataclasses.replace(
            super().__sklearn_tags__(), input_tags=get_tags(self._classifier()).input_tags
        )

    def get_metadata_routing(self) -> MetadataRouter:
        """Returns where scikit-learn's metadata routing sends the arguments of `fit`."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            estimator=self._classifier(), method_mapping=MethodMapping().add(caller="fit", callee="fit")
        )
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))

    def fit(
        self, X: Features, y: Any, sample_weight: Any = None, groups: Any = None, **fit_params: object
    ) -> Self:
        """Fits the classifier on each training fold, and the calibrator on the held-out scores.

        Args:
          X: the features.
          y: the class labels, `[N]`.
          sample_weight: `[N]` weights, for the calibrator and for the classifier if its `fit` takes them.
          groups: `[N]` group IDs, for the splitter and an inner search. With a number as `cv`, a group's
            rows share a fold.
          **fit_params: passed to the classifier's `fit`.

        Returns:
          This estimator.
        """
        estimator, y = self._classifier(), column_or_1d(y, warn=True)
        check_classification_targets(y)
        X, y, groups = indexable(X, y, groups)
        self._check_parameters(estimator)
        # Only an ensemble on a precomputed kernel fills this, for `predict_proba` to slice the kernel by.
        self._training_rows: list[np.ndarray] = []
        if sample_weight is not None:
            sample_weight = np.asarray(sample_weight)
            if sample_weight.ndim != 1 or not sample_weight.any():
                raise UserError("sample_weight must have one weight for each row, and not all of them zero.")
            sample_weight = checked_weights(sample_weight, len(y))
        if isinstance(estimator, FrozenEstimator):
            self.classes_, self.estimators_ = np.asarray(estimator.classes_), [estimator]
            rows, scores = np.arange(len(y)), _scores(estimator, X, self.classes_)
        else:
            self.classes_ = np.unique(y)
            params = self._arguments_for_classifier(fit_params, sample_weight, groups)
            splits, groups = self._splits(X, y, groups)  # Without `groups`, duplicate rows may be grouped.
            rows, scores = self._fit_folds(X, y, splits, params)  # Also sets `estimators_`.
        # `scores[i]` is for the row `rows[i]`. If test folds overlap, a row has several scores, which are not
        # independent. Giving each row its own group ID tells the calibrator so.
        if groups is None and len(np.unique(rows)) < len(rows):
            groups = np.arange(len(y))
        self.calibrator_ = self._fit_calibrator(
            scores,
            y[rows],
            weights=None if sample_weight is None else sample_weight[rows],
            groups=None if groups is None else np.asarray(groups)[rows],
        )
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimators_[0], name):
                setattr(self, name, getattr(self.estimators_[0], name))
        return self

    def _check_parameters(self, estimator: BaseEstimator) -> None:
        if self.ensemble not in ("auto", True, False):
            raise UserError(f"ensemble must be 'auto', True or False, not {self.ensemble!r}.")
        if isinstance(self.cv, str):  # Older scikit-learn took cv="prefit" for an already fitted classifier.
            raise UserError(
                "For a classifier that is already fitted, pass FrozenEstimator(classifier), not cv."
            )
        if hasattr(estimator, "predict_proba"):
            return
        if not hasattr(estimator, "decision_function"):
            raise UserError(f"{type(estimator).__name__} has neither predict_proba nor decision_function.")
        # In a pipeline, the parameter's name starts with its step's.
        if any(
            name.endswith("decision_function_shape") and value == "ovo"
            for name, value in estimator.get_params().items()
        ):
            raise UserError("Calibration needs one score per class: set decision_function_shape='ovr'.")

    def _arguments_for_classifier(self, params: dict, weights: np.ndarray | None, groups: Any) -> dict:
        """Returns the arguments for the classifier's `fit`: `params`, and the weights and groups it takes."""
        if get_config()["enable_metadata_routing"]:
            return dict(
                process_routing(self, "fit", sample_weight=weights, groups=groups, **params).estimator.fit
            )
        # A search such as `GridSearchCV` takes `groups` among its `**params`, so its signature does not tell.
        is_search = {"estimator", "cv", "refit"} <= self._classifier().get_params(deep=False).keys()
        if groups is not None and (is_search or has_fit_parameter(self._classifier(), "groups")):
            params = params | {"groups": groups}
        if weights is None:
            return params
        if has_fit_parameter(self._classifier(), "sample_weight"):
            return params | {"sample_weight": weights}
        if not any(name.endswith("sample_weight") for name in params):
            warnings.warn(
                f"{type(self._classifier()).__name__}.fit takes no sample_weight, so only the calibrator is "
                "weighted. For a Pipeline, also pass STEP__sample_weight.",
                stacklevel=3,
            )
        return params

    def _splits(self, X: Features, y: np.ndarray, groups: Any) -> tuple[list[tuple[np.ndarray, ...]], Any]:
        """Returns each fold's (train, test) row indices, and the group IDs that were used to split.

        If `cv` is a number and `groups` is None, duplicate rows are grouped, to prevent leakage.
        """
        if len(self.classes_) < 2:
            raise UserError("Calibration needs at least two classes, but y has only one class.")
        splitter = check_cv(self.cv, y, classifier=True)
        if self.cv is None or isinstance(self.cv, numbers.Integral):  # A number of folds. None means 5.
            if groups is not None:
                splitter = StratifiedGroupKFold(splitter.n_splits)
            elif (copies := _duplicate_groups(X)) is not None:
                has_four_distinct_rows_per_fold = len(np.unique(copies)) >= 4 * splitter.n_splits
                if has_four_distinct_rows_per_fold:
                    folds = _folds_of_copies(copies, y, splitter.n_splits)
                    return list(PredefinedSplit(folds).split()), copies
        return [tuple(map(np.asarray, split)) for split in splitter.split(X, y, groups)], groups

    def _fit_folds(
        self, X: Features, y: np.ndarray, splits: list[tuple[np.ndarray, ...]], params: dict
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fits a classifier per fold into `estimators_`. Returns the test folds' row indices and scores."""
        training_rows = [train for train, _ in splits]
        if not self.ensemble:  # One more classifier is fitted on all the rows, and only it is kept.
            training_rows.append(np.arange(len(y)))
        classifiers = Parallel(self.n_jobs)(
            delayed(_fit_clone)(self._classifier(), X, y, rows, params) for rows in training_rows
        )
        self.estimators_ = classifiers if self.ensemble else [classifiers.pop()]
        if self.ensemble and get_tags(classifiers[0]).input_tags.pairwise:
            self._training_rows = training_rows  # To pick each classifier's columns of a precomputed kernel.
        scores = [
            _scores(classifier, _slice_if_kernel(classifier, _safe_indexing(X, test), train), self.classes_)
            for classifier, (train, test) in zip(classifiers, splits, strict=True)
        ]
        return np.concatenate([test for _, test in splits]), np.concatenate(scores)

    def _fit_calibrator(
        self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray | None, groups: np.ndarray | None
    ) -> posthoc.Calibrator:
        """Fits a calibrator on held-out probabilities or margins. The labels `y` are values of `classes_`."""
        class_names = {label: str(label) for label in self.classes_.tolist()}
        if unknown := set(y.tolist()) - class_names.keys():
            raise UserError(f"y has the label {unknown.pop()!r}, which the frozen classifier does not know.")
        labels = np.array([class_names[label] for label in y.tolist()])
        method = "platt" if self.method == "sigmoid" else self.method
        if len(class_names) > 2 and self.method in ("sigmoid", "isotonic"):
            method = f"{method}_ovr"  # One-vs-rest.
        are_margins = not hasattr(self.estimators_[0], "predict_proba")
        scale = _margin_scale(scores) if are_margins and method != "identity" else 1.0
        fit = functools.partial(
            posthoc.calibrate,
            scores / scale,
            labels,
            from_logits=are_margins,
            weights=weights,
            groups=groups,
            class_names=list(class_names.values()),
        )
        calibrator = fit(method=method)
        # "auto" may choose no calibration. Use temperature scaling instead for margins, whose scale is
        # arbitrary, and for probabilities of exactly 0, as from a forest's votes.
        if method == "auto" and calibrator.method == "identity" and (are_margins or (scores == 0).any()):
            calibrator = fit(method="temperature")
        return dataclasses.replace(calibrator, logit_scale=scale)

    def predict_proba(self, X: Features) -> np.ndarray:
        """Returns `[N, K]` calibrated probabilities, in the order of `classes_`."""
        check_is_fitted(self)
        total: Any = 0
        for fold, classifier in enumerate(self.estimators_):
            # `_training_rows` is empty unless `X` is a precomputed kernel, which each fold must slice.
            features = (
                _slice_if_kernel(classifier, X, self._training_rows[fold]) if self._training_rows else X
            )
            total += np.asarray(self.calibrator_.predict(_scores(classifier, features, self.classes_)))
        # A binary margin gives only `[N]` probabilities. `distributions` expands either form to
        # `[N, outputs, K]`, and there is one output, since this is not multi-label.
        return self.calibrator_.distributions(total / len(self.estimators_)).squeeze(axis=1)

    def predict(self, X: Features) -> np.ndarray:
        """Returns the class of highest calibrated probability for each row."""
        top_classes = self.predict_proba(X).argmax(1)  # First, as it raises NotFittedError.
        return self.classes_[top_classes]
