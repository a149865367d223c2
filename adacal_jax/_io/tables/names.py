"""Guessing a column's role from its name. The patterns match the result of `cells.normalised_name`."""

import os
import re
from collections.abc import Sequence

from adacal_jax._io.cells import normalised_name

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


def is_named_like(name: str, pattern: str) -> bool:
    """Whether a column's whole name matches a regular expression such as `TRUTH`, in any spelling."""
    return re.fullmatch(pattern, normalised_name(name)) is not None


def prefix(name: str) -> str | None:
    """Returns the prefix of a per-class column name (`prob` for `prob_cat`), or None if it has none."""
    return match["prefix"].casefold() if (match := _CLASS_PREFIX.fullmatch(name)) else None


def class_in_name(name: str) -> str:
    """Returns the class in a column name (`cat` for `prob_cat` or `P(cat)`), or else the whole name."""
    if not (match := _CLASS_PREFIX.fullmatch(name)):
        return name
    before, rest = name[: match.start("subject")], match["subject"]  # For `P(cat)`, "P(" and "cat)".
    # If the class is in brackets, drop the closing one.
    return rest[:-1] if (before[-1], rest[-1]) in [("(", ")"), ("[", "]")] else rest


def class_names(names: Sequence[str]) -> tuple[str, ...]:
    """Returns class names by stripping the columns' prefixes: `prob_cat` gives cat, and `c3` gives 3."""
    # If every name has a known prefix, such as `prob_` or `logit_`, keep the part after it.
    if all(prefix(name) for name in names):
        names = [class_in_name(name) for name in names]
    # Then strip any other shared stem, but only if that leaves whole numbers.
    stem = os.path.commonprefix(names).rstrip("0123456789")  # Of c10 and c11 it is "c", not "c1".
    suffixes = tuple(name[len(stem) :] for name in names)
    return suffixes if all(text.isdecimal() for text in suffixes) else tuple(names)


def says_logits(names: Sequence[str]) -> bool:
    """Returns whether every name starts with "logit" or "log odds"."""
    return all(re.match("logit|log.?odds", name, re.IGNORECASE) for name in names)


def is_identifier(name: str) -> bool:
    """Whether a column is named like `id`, `patient_id`, `CustomerID` or `file`."""
    return is_named_like(name, IDENTIFIER) or bool(re.search("[a-z]I[dD]$", name))
