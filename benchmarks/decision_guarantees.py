"""How often each decision guarantee fails, and how many cases it answers.

    python benchmarks/decision_guarantees.py simulate [--trials=100]
    python benchmarks/decision_guarantees.py answered FILE.npz --max_error=0.2
    pip install mapie && python benchmarks/decision_guarantees.py mapie

`simulate` writes a report on miscalibrated binary scores, loads its calibrator.json, and scores the saved
rule on the whole population. `answered` calibrates on a file's even rows. Its odd rows are the population,
from which each fit draws a sample.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
from scipy import special

from adacal_jax import decisions, posthoc, reporting

TARGETS = {"max_error": 0.1, "min_precision": 0.85, "min_recall": 0.9}
DESIGNS = ("independent", "tied scores", "weights", "groups")
MEAN, SPREAD = -0.5, 2.5  # Of the true log-odds.
POPULATION = special.expit(MEAN + SPREAD * special.ndtri((np.arange(20_000) + 0.5) / 20_000))


def model_scores(chances: np.ndarray, design: str) -> np.ndarray:
    scores = special.expit(1.5 * special.logit(chances) + 0.5)
    return (20 * scores).round() / 20 if design == "tied scores" else scores


def draw(seed: int, design: str, count: int = 2000) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Returns the true chances, the labels, and the weights or groups."""
    rng = np.random.default_rng(seed)
    chances, luck = special.expit(rng.normal(MEAN, SPREAD, count)), rng.normal(size=count)
    extras = {}
    if design == "groups":  # 100 groups, whose rows share half of the variance of their luck.
        extras["groups"] = rng.integers(0, 100, count)
        luck = (luck + rng.normal(size=100)[extras["groups"]]) / np.sqrt(2)
    labels = (special.ndtr(luck) < chances).astype(int)
    if design == "weights":  # One negative in three is kept.
        kept = (labels == 1) | (rng.random(count) < 1 / 3)
        return chances[kept], labels[kept], {"weights": np.where(labels[kept], 1.0, 3.0)}
    return chances, labels, extras


def true_value(kind: str, decided: np.ndarray) -> float:
    """Returns the population's error rate, precision or recall."""
    if kind == "max_error":
        return np.where(decided == 1, 1 - POPULATION, POPULATION)[decided >= 0].mean()
    return POPULATION[decided == 1].sum() / (
        (decided == 1).sum() if kind == "min_precision" else POPULATION.sum()
    )


def simulate(trials: int) -> None:
    print(f"| Target | {' | '.join(DESIGNS)} |\n|---|---|---|---|---|")
    for number, (kind, target) in enumerate(TARGETS.items()):
        cells = []
        for design in DESIGNS:
            values = []
            for seed in range(number * trials, (number + 1) * trials):
                chances, labels, extras = draw(seed, design)
                with tempfile.TemporaryDirectory() as folder:
                    options = {kind: target, "report": False, **extras}
                    reporting.write_report(folder, model_scores(chances, design), labels, **options)
                    saved = posthoc.load(Path(folder, "calibrator.json"))
                if not saved.rule.warnings:
                    values.append(
                        true_value(kind, saved.rule.decide(saved.predict(model_scores(POPULATION, design))))
                    )
            failed = sum(value > target if kind == "max_error" else value < target for value in values)
            cells.append(f"{failed / trials:.0%} ({len(values) / trials:.0%})")
        print(f"| `{kind}={target}` | {' | '.join(cells)} |", flush=True)
    print("The share of trials that missed the target and, in brackets, the share that found a threshold.")


def answered(path: Path, max_error: float) -> None:
    arrays = np.load(path)
    logits, labels = arrays["logits"], arrays["labels"]
    probs = posthoc.calibrate(logits[::2], labels[::2], from_logits=True).predict(logits[1::2])
    labels = labels[1::2]
    for count in (300, 600, 2000):
        shares, broken = [], 0
        for seed in range(40):
            rows = np.random.default_rng(seed).integers(len(labels), size=count)
            decided = decisions.fit(probs[rows], labels[rows], max_error=max_error).decide(probs)
            shares.append(np.mean(decided >= 0))
            broken += np.sum((decided >= 0) & (decided != labels)) > max_error * np.sum(decided >= 0)
        print(f"{count} rows: {np.mean(shares):.2f} answered; over the limit in {broken} of 40 draws")


def beside_mapie() -> None:
    from mapie.risk_control import BinaryClassificationController

    def both_classes(scores: np.ndarray) -> np.ndarray:
        return np.column_stack([1 - scores, scores])

    for count in (300, 1000, 5000):
        recalls = []
        for seed in range(40):
            chances, labels, _ = draw(seed, "independent", count)
            ours = decisions.fit(chances, labels, min_precision=0.85).decide(POPULATION)
            peer = BinaryClassificationController(both_classes, "precision", 0.85, confidence_level=0.95)
            peer.calibrate(chances, labels)
            theirs = (
                np.zeros(len(POPULATION)) if peer.best_predict_param is None else peer.predict(POPULATION)
            )
            recalls.append([true_value("min_recall", decided) for decided in (ours, theirs)])
        print(
            "{} rows: recall at 85% precision is {:.2f}, and MAPIE's {:.2f}".format(
                count, *np.mean(recalls, 0)
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["simulate", "answered", "mapie"])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--max_error", type=float, default=0.05)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.what == "simulate":
        simulate(args.trials)
    elif args.what == "answered":
        answered(args.file, args.max_error)
    else:
        beside_mapie()


if __name__ == "__main__":
    main()
