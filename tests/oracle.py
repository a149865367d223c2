"""The definitions in float64 NumPy, written for clarity and sharing no code with the package."""

import numpy as np


def softmax(logits):
    exps = np.exp(logits - logits.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)


def sample(seed, count=500, classes=7, sharpen=1.5):
    """Float32 probabilities, and labels drawn from what they were before sharpening."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, classes))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return softmax(sharpen * logits).astype(np.float32), labels


def _bins(confidence, correct, uppers):
    """(size, confidence, accuracy) of each bin that holds something."""
    index = np.searchsorted(uppers, confidence, side="left")
    groups = [index == b for b in np.unique(index)]
    return np.array([(g.sum(), confidence[g].mean(), correct[g].mean()) for g in groups]).T


def width_bins(confidence, correct, num_bins):
    return _bins(confidence, correct, np.float32([m / num_bins for m in range(1, num_bins + 1)]))


def mass_bins(confidence, correct, num_bins):
    parts = np.array_split(np.sort(confidence), num_bins)
    return _bins(confidence, correct, [part[-1] for part in parts if len(part)])


def _mean_gap(size, confidence, accuracy):
    return (size * abs(confidence - accuracy)).sum() / size.sum()


def smooth_ece(confidence, correct):
    grid = (np.arange(1000) + 0.5) / 1000
    images = np.concatenate([sign * confidence + shift for sign in (1, -1) for shift in (-2, 0, 2)])
    residuals = np.tile(confidence - correct, 6)
    halved_squares = 0.5 * (grid[:, None] - images) ** 2
    low, high = 0.0, 1.0
    for _ in range(16):
        width = (low + high) / 2
        kernel = np.exp(np.maximum(halved_squares / -(width**2), -100))  # Underflow is slow.
        error = abs(kernel @ residuals).mean() / (width * np.sqrt(2 * np.pi) * len(confidence))
        low, high = (width, high) if error > width else (low, width)
    return error


def figures(probs, labels, num_bins=15):
    probs = np.float64(probs)
    confidence, correct, truth = probs.max(1), probs.argmax(1) == labels, np.eye(probs.shape[1])[labels]
    size, mean, accuracy = width_bins(confidence, correct, num_bins)
    over, under = ((size * np.maximum(s * (mean - accuracy), 0)).sum() / size.sum() for s in (1, -1))
    debiased = sum(
        n * ((c - a) ** 2 - a * (1 - a) / (n - 1))
        for n, c, a in mass_bins(confidence, correct, num_bins).T
        if n > 1
    )
    return {
        "accuracy": correct.mean(),
        "ece": _mean_gap(size, mean, accuracy),
        "overconfidence_error": over,
        "underconfidence_error": under,
        "confidence_balance": min(over, under) / max(over, under),
        "mce": abs(mean - accuracy).max(),
        "equal_mass_ece": _mean_gap(*mass_bins(confidence, correct, num_bins)),
        "debiased_ece": np.sqrt(max(debiased / len(labels), 0)),
        "classwise_ece": np.mean(
            [_mean_gap(*width_bins(p, t, 100)) for p, t in zip(probs.T, truth.T, strict=True)]
        ),
        "nll": -np.log(np.maximum((probs * truth).sum(1), 1e-12)).mean(),
        "brier": ((probs - truth) ** 2).sum(1).mean(),
        "top_label_brier": ((confidence - correct) ** 2).mean(),
    }
