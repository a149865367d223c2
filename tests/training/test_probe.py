import numpy as np
import pytest
from pytest import approx
from scipy import special
from sklearn.linear_model import LogisticRegression

from adacal_jax.data.text.lengths import grouped_batches, inference_batches
from adacal_jax.training.familiarity import fit_familiarity
from adacal_jax.training.probe import fit_probe, stratified_folds


def embeddings(count, classes=4, separation=1.5, seed=0):
    centres = separation * np.random.default_rng(9).normal(size=(classes, 20)) / 20**0.5
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    return np.float32(50 + 7 * (centres[labels] + rng.normal(size=(count, 20)))), labels


def logits_of(probe, x):
    return x @ probe.head["kernel"] + probe.head["bias"]


def test_the_head_is_scikit_learns_at_the_chosen_penalty_up_to_a_temperature():
    x, y = embeddings(400)
    probe = fit_probe(x, y, 4)
    unit = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    expected = (
        LogisticRegression(C=1 / probe.penalty, tol=1e-8).fit(np.float64(unit), y).decision_function(unit)
    )
    assert np.corrcoef(logits_of(probe, x).ravel(), expected.ravel())[0, 1] > 0.9999


@pytest.mark.parametrize(("classes", "separation"), [(2, 2.0), (4, 0.0), (4, 1.5), (4, 12.0)])
def test_it_is_calibrated_on_new_rows_whatever_the_signal(classes, separation):
    probe = fit_probe(*embeddings(600, classes, separation), classes)
    x, y = embeddings(20_000, classes, separation, seed=1)
    probs = special.softmax(logits_of(probe, x), 1)
    assert probs.max(1).mean() == approx(np.mean(probs.argmax(1) == y), abs=0.035)


def test_copies_within_groups_do_not_inflate_the_confidence():
    x, y = (array.repeat(5, 0) for array in embeddings(80, separation=0.0))
    new = embeddings(1000, separation=0.0, seed=1)[0]
    grouped, leaky = (fit_probe(x, y, 4, groups=groups) for groups in (np.arange(400) // 5, None))
    confidences = [special.softmax(logits_of(probe, new), 1).max(1).mean() for probe in (grouped, leaky)]
    assert confidences[0] < 0.36 and confidences[1] > 0.5


def test_weights_set_the_priors():
    x, y = embeddings(3000, classes=2)
    weights = np.where(y == 0, 9.0, 1.0)
    probs = special.softmax(logits_of(fit_probe(x, y, 2, weights), x), 1)
    assert np.average(probs[:, 1], weights=weights) == approx(0.1, abs=0.015)


def test_every_fold_has_its_share_of_each_class():
    labels = np.arange(70) % 7
    assert (np.bincount(5 * labels + stratified_folds(labels, None)) == 2).all()


def test_familiar_inputs_are_flagged_at_the_stated_rate():
    x = embeddings(25_000)[0] - 50
    familiarity = fit_familiarity(x[:1000], x[1000:5000], 0.05)
    assert familiarity.is_unfamiliar(x[5000:]).mean() == approx(0.05, abs=0.01)
    assert fit_familiarity(x[:1000], x[1000:1009], 0.05).rate == 0.1


def test_batching_by_length_keeps_every_row_once():
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.05, 3200)
    batches = list(inference_batches(lengths, 1))
    assert sorted(np.concatenate([rows for rows, _, _ in batches])) == list(range(3200))
    assert all(len(rows) <= size and lengths[rows].max() <= length for rows, size, length in batches)
    grouped = grouped_batches(shuffled := rng.permutation(3200).reshape(100, 32), lengths)
    assert sorted(grouped.ravel()) == list(range(3200))
    assert lengths[grouped].max(1).sum() < lengths[shuffled].max(1).sum() / 2
