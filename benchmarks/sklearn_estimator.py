"""CalibratedClassifier beside CalibratedClassifierCV: python benchmarks/sklearn_estimator.py DATA_FOLDER

The folder holds drift/employment_reference.parquet and Banking77 in text/. Each pair is fitted on half of its
rows and scored on the other half. NLL and seconds are means over three such splits.
"""

import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC

from adacal_jax.data.sources import load_dataset
from adacal_jax.sklearn import CalibratedClassifier


def pairs(folder: Path) -> Iterator[tuple[str, object, object, np.ndarray]]:
    forest = RandomForestClassifier(50, random_state=0)
    yield "Breast cancer, random forest", forest, *datasets.load_breast_cancer(return_X_y=True)
    census = pd.read_parquet(folder / "drift/employment_reference.parquet").sample(10_000, random_state=0)
    features = census[[name for name in census if name.isupper()]].to_numpy(float)
    yield "Census, boosted trees", HistGradientBoostingClassifier(), features, census["employed"].to_numpy()
    yield "Census, naive Bayes", GaussianNB(), features, census["employed"].to_numpy()
    yield "Digits, random forest", forest, *datasets.load_digits(return_X_y=True)
    images, labels = load_dataset("fashion_mnist_mini").train
    pixels = np.reshape(images[:, ::2, ::2], (len(images), -1)) / 255
    yield "Fashion-MNIST, logistic regression", LogisticRegression(), pixels, labels
    tickets = pd.read_csv(next(folder.glob("text/*train*.csv")))
    yield (
        "Banking77, linear SVM",
        LinearSVC(),
        TfidfVectorizer().fit_transform(tickets["text"]),
        tickets.iloc[:, 1].to_numpy(),
    )


def measure(model: object, X: object, y: np.ndarray) -> tuple[float, float]:
    results = []
    for seed in range(3):
        X_fit, X_test, y_fit, y_test = train_test_split(X, y, test_size=0.5, stratify=y, random_state=seed)
        start = time.perf_counter()
        model.fit(X_fit, y_fit)
        results.append((time.perf_counter() - start, log_loss(y_test, model.predict_proba(X_test))))
    seconds, nll = np.mean(results, axis=0)
    return nll, seconds


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    methods, ratios = ("sigmoid", "isotonic", "temperature"), []
    print(f"| Pair | {' | '.join(methods)} | Ours | Ours ÷ the best |\n|---|---|---|---|---|---|")
    for name, classifier, X, y in pairs(folder):
        models = [
            *(CalibratedClassifierCV(classifier, method=m) for m in methods),
            CalibratedClassifier(classifier),
        ]
        results = [measure(model, X, y) for model in models]
        ratios.append(results[-1][0] / min(nll for nll, _ in results[:-1]))
        cells = " | ".join(f"{nll:.4f} ({seconds:.1f} s)" for nll, seconds in results)
        print(f"| {name} | {cells} | {ratios[-1]:.3f} |", flush=True)
    print(f"Mean ratio: {np.mean(ratios):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
