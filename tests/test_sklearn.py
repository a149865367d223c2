import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from pytest import approx
from sklearn import datasets, model_selection
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from adacal_jax import posthoc
from adacal_jax.errors import UserError
from adacal_jax.sklearn import CalibratedClassifier


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([CalibratedClassifier(LogisticRegression(), cv=3), CalibratedClassifier()])
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("classifier", [GaussianNB(), LinearSVC(C=1e-4)])
@pytest.mark.parametrize("method", ["auto", "sigmoid", "isotonic"])
def test_confidence_matches_accuracy_on_new_rows(classes, classifier, method):
    X, y = datasets.make_classification(
        6000, n_informative=4, n_redundant=14, n_classes=classes, random_state=0
    )
    y = np.array(["w", "x", "y", "z"])[y]
    model = CalibratedClassifier(classifier, method=method).fit(X[:2000], y[:2000])
    probs = pickle.loads(pickle.dumps(model)).predict_proba(X[2000:])
    assert probs.max(1).mean() == approx(
        model.score(X[2000:], y[2000:]), abs=0.035 if method == "auto" else 0.05
    )


def test_integer_labels_are_not_taken_for_positions():
    X, y = datasets.load_iris(return_X_y=True)
    model = CalibratedClassifier(GaussianNB()).fit(X, y + 1)
    assert model.score(X, y + 1) > 0.9 and model.calibrator_.class_names == ("1", "2", "3")


@pytest.mark.parametrize("frozen", [False, True])
def test_the_saved_calibrator_reproduces_a_single_classifier(frozen, tmp_path):
    X, y = datasets.load_digits(return_X_y=True)
    classifier = FrozenEstimator(GaussianNB().fit(X[::2], y[::2])) if frozen else GaussianNB()
    model = CalibratedClassifier(classifier, ensemble="auto" if frozen else False).fit(X[1::2], y[1::2])
    model.calibrator_.save(tmp_path / "c.json")
    (single,) = model.estimators_
    assert posthoc.load(tmp_path / "c.json").predict(single.predict_proba(X)) == approx(
        model.predict_proba(X)
    )
    assert log_loss(y, model.predict_proba(X)) < log_loss(y, single.predict_proba(X)) / 2


@pytest.mark.parametrize(
    "cv", [5, model_selection.GroupKFold(4), model_selection.GroupShuffleSplit(random_state=0)]
)
def test_groups_stop_a_memorising_classifier_from_looking_good(cv):
    rng = np.random.default_rng(0)
    X, y, groups = (
        x.repeat(4, 0) for x in (rng.normal(size=(300, 5)), rng.integers(2, size=300), np.arange(300))
    )
    model = CalibratedClassifier(KNeighborsClassifier(1), cv=cv).fit(X, y, groups=groups)
    assert model.predict_proba(rng.normal(size=(200, 5))).max() < 0.62


def test_weights_undo_downsampling():
    X, y = datasets.make_classification(30_000, weights=[0.95], random_state=0)
    kept = (y == 1) | (np.arange(len(y)) % 10 == 0)
    with pytest.warns(UserWarning, match="only the calibrator is weighted"):
        model = CalibratedClassifier(make_pipeline(GaussianNB())).fit(X[kept], y[kept], 10 - 9 * y[kept])
    assert model.predict_proba(X)[:, 1].mean() == approx(y.mean(), rel=0.1)


def test_a_grid_search_over_a_pipeline_of_a_data_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"town": rng.choice(["a", "b"], 400), "x": rng.normal(size=400)}, index=rng.permutation(400)
    )
    y = (frame.x + 2 * (frame.town == "a") + rng.logistic(size=400) > 1).map({True: "yes", False: "no"})
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    model = CalibratedClassifier(
        make_pipeline(encoder, LogisticRegression()), cv=model_selection.TimeSeriesSplit(3)
    )
    grid = {"method": ["auto", "sigmoid"], "estimator__logisticregression__C": [0.1, 1]}
    search = model_selection.GridSearchCV(model, grid, scoring="neg_log_loss", cv=2, error_score="raise").fit(
        frame, y
    )
    assert search.best_score_ > -0.62 and list(search.feature_names_in_) == ["town", "x"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classifier", [GaussianNB(), LinearSVC()])
def test_a_class_that_a_training_fold_lacks(classifier):
    X, y = datasets.load_iris(return_X_y=True)
    model = CalibratedClassifier(classifier).fit(X[49:], y[49:])
    assert model.predict_proba(X).sum(1) == approx(1) and model.score(X[50:], y[50:]) > 0.9


def test_refusals(monkeypatch):
    X, y = datasets.load_iris(return_X_y=True)
    for model, message in [
        (CalibratedClassifier(SVC(decision_function_shape="ovo")), "one score per class"),
        (CalibratedClassifier(cv="prefit"), "FrozenEstimator"),
        (CalibratedClassifier(FrozenEstimator(GaussianNB().fit(X[:100], y[:100]))), "does not know"),
    ]:
        with pytest.raises(UserError, match=message):
            model.fit(X, y)
    monkeypatch.delitem(sys.modules, "adacal_jax.sklearn")
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        import adacal_jax.sklearn  # noqa: F401


def test_a_precomputed_kernel_and_routed_weights_reach_the_classifier():
    X, y = datasets.make_classification(300, random_state=0)
    for ensemble in (True, False):
        kernel = CalibratedClassifier(SVC(kernel="precomputed"), ensemble=ensemble).fit(X @ X.T, y)
        plain = CalibratedClassifier(SVC(kernel="linear"), ensemble=ensemble).fit(X, y)
        assert kernel.predict_proba(X[:20] @ X.T) == approx(plain.predict_proba(X[:20]), abs=1e-3)
    for is_requested in (True, False):
        with sklearn.config_context(enable_metadata_routing=True):
            inner = make_pipeline(LogisticRegression().set_fit_request(sample_weight=is_requested))
            model = CalibratedClassifier(inner, ensemble=False).fit(X, y, sample_weight=1 + 4.0 * y)
        expected = LogisticRegression().fit(X, y, 1 + 4.0 * y * is_requested)
        assert model.estimators_[0][-1].intercept_ == approx(expected.intercept_)


def test_folds_stay_stratified_when_some_rows_are_copies():
    rng = np.random.default_rng(0)
    rows = np.append(np.arange(500), rng.choice(500, 100))
    X, y = rng.normal(size=(500, 3))[rows], np.where(rng.random(500) < 0.1, "rare", "usual")[rows]
    folds = CalibratedClassifier(GaussianNB()).fit(X, y).estimators_
    expected = 0.8 * np.unique(y, return_counts=True)[1]
    assert len(folds) == 5 and all(fold.class_count_ == approx(expected, abs=3) for fold in folds)


def test_copies_do_not_make_a_memorising_classifier_look_good():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(300, 5)), (2, 1)), np.tile(rng.integers(2, size=300), 2)
    model = CalibratedClassifier(KNeighborsClassifier(1)).fit(X, y)
    assert model.predict_proba(rng.normal(size=(200, 5))).max() < 0.7


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("scale", [1e-4, 1e8])
def test_the_scale_of_the_margins_does_not_matter(classes, scale, tmp_path):
    X, y = datasets.make_classification(1000, n_informative=6, n_classes=classes, random_state=0)
    classifier = LinearSVC().fit(X[:500], y[:500])
    expected = CalibratedClassifier(FrozenEstimator(classifier)).fit(X[500:], y[500:]).predict_proba(X)
    classifier.coef_, classifier.intercept_ = scale * classifier.coef_, scale * classifier.intercept_
    model = CalibratedClassifier(FrozenEstimator(classifier)).fit(X[500:], y[500:])
    assert model.predict_proba(X) == approx(expected, abs=1e-4)
    X[500] *= 1e4  # One outlier must not set the scale.
    refitted = CalibratedClassifier(FrozenEstimator(classifier)).fit(X[500:], y[500:])
    assert refitted.calibrator_.logit_scale == model.calibrator_.logit_scale == scale
    X[500] /= 1e4
    model.calibrator_.save(tmp_path / "c.json")
    saved = posthoc.load(tmp_path / "c.json").predict(classifier.decision_function(X))
    assert saved == approx(expected if classes > 2 else expected[:, 1], abs=1e-4)
