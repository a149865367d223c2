"""Guessing a column's role from its name. The patterns match names normalised by `cells.key`."""

import os
import re
from collections.abc import Sequence

from adacal_jax._io.cells import key

TRUTH = (
    "labels?|true_?(label|class)|y_?true|ground_?truth|y|y_test|target|true|truth|actual|class|outcome|observed|obs|gt"
    "|(actual|gold)_(label|class)"
)
PREDICTION = "(y_?)?(pred(icted|iction|s)?|hat)(_?(label|class))?|(label|class)_pred(icted)?|predict"
CONFIDENCE = "conf(idence)?s?|max_prob|top_?1_prob"
CORRECT = "(is_)?correct"
SCORE = (
    "(y_|(y_)?pred(icted|iction)?_)?(score|prob|proba|probability|risk|logit|log_odds)s?"
    "|p|p_?hat|p_?ctr|calibrated"
)
WEIGHT = r"(.*_)?(weights?|wt|wgt)(_.*)?|.*weights?|w|ipw|count|freq(uency)?|exposure|sampl(e|ing)_rate"
ROW_NUMBER = r"|unnamed_\d+|(row_?)?index|index_level_0|idx|level_0|row|no|nr|n|fold"
IDENTIFIER = "(.*_)?id(_.*)?|file(_?name)?|path|image|sample"

_CLASS_PREFIX = re.compile(
    r"\.?(?:y_)?(?P<prefix>p|pr|(?:pred(?:ict(?:ed|ion)?)?_)?(?:probs?|proba|probability|scores?)"
    r"|pred|logits?|class)(?:_|[\W_]+|(?=\d))(?P<subject>.+)",
    re.IGNORECASE,
)


def prefix(name: str) -> str | None:
    """Returns the prefix of a per-class column name (`prob` for `prob_cat`), or None if it has none."""
    return match["prefix"].casefold() if (match := _CLASS_PREFIX.fullmatch(name)) else None


def subject(name: str) -> str:
    """Returns the class in a column name (`cat` for `prob_cat` or `P(cat)`), or else the whole name."""
    if not (match := _CLASS_PREFIX.fullmatch(name)):
        return name
    # In `P(cat)` the pattern skips the opening bracket and captures "cat)", so the closing one must go.
    is_bracketed = name[match.start("subject") - 1] + name[-1] in ("()", "[]")
    return match["subject"][:-1] if is_bracketed else match["subject"]


def class_names(names: Sequence[str]) -> tuple[str, ...]:
    """Returns class names by stripping the columns' prefixes: `prob_cat` gives cat, and `c3` gives 3."""
    if all(map(prefix, names)):
        names = list(map(subject, names))
    stem = os.path.commonprefix(names).rstrip("0123456789")  # Of c10 and c11 it is "c", not "c1".
    suffixes = tuple(name[len(stem) :] for name in names)
    return suffixes if all(text.isdecimal() for text in suffixes) else tuple(names)


def says_logits(names: Sequence[str]) -> bool:
    """Returns whether every name starts with "logit" or "log odds"."""
    return all(re.match("logit|log.?odds", name, re.IGNORECASE) for name in names)


def is_identifier(name: str) -> bool:
    """Whether a column is named like `id`, `patient_id`, `CustomerID` or `file`."""
    return bool(re.fullmatch(IDENTIFIER, key(name)) or re.search("[a-z]I[dD]$", name))
