"""Parsing and normalising the text of table cells."""

import math
import re
import unicodedata

MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")
CERTAINLY_MISSING = ("", "nan", "#n/a", "<na>")  # "None" or "NA" may be a class, unless labels are numeric.
# A segment column with at most this many distinct numbers is categorical. Whole numbers get the higher limit.
MAX_NUMERIC_CODES, MAX_INTEGER_CODES = 12, 30
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.IGNORECASE)


def parse_number(cell: str) -> float:
    """Parses a cell as a float, accepting decimal commas and percent signs. Returns NaN on failure."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-").replace(",", ".")
    digits = text.removesuffix("%").strip()
    if not _NUMBER.fullmatch(digits):
        return math.nan
    return float(digits) / 100 if text.endswith("%") else float(digits)


def is_number(cell: str) -> bool:
    return not math.isnan(parse_number(cell))


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING


def is_missing_or_dash(cell: str) -> bool:
    """Whether a cell among numbers or dates means that the value is missing."""
    return is_missing(cell) or cell.strip() in ("?", "-")


def tidy(cell: object) -> str:
    """Returns a cell as NFC text, without extra whitespace or a spreadsheet's formula-escaping apostrophe."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    return re.sub(r"^'(?=[=+\-@])", "", text)  # Undoes `escaping.csv_text`.


def canonical_label(label: object) -> str:
    """Returns a label's canonical spelling: 3, 3.0 and "3,0" become "3", and TRUE becomes "1"."""
    text = tidy(label)
    if text.casefold() in ("false", "true"):
        return "1" if text.casefold() == "true" else "0"
    if text.isdecimal():  # Not by way of a float, which would round a long ID.
        return text.lstrip("0") or "0"
    value = parse_number(text)
    if not math.isfinite(value) or text.endswith("%"):
        return text
    return str(int(value)) if value.is_integer() else text.replace(",", ".")


def category_name(cell: object) -> str:
    """Returns a cell's category name, or "(missing)" if it is empty.

    Unlike `canonical_label`, it keeps codes such as 007 and 7 distinct.
    """
    text = tidy(cell)
    if text.casefold() in ("", "nan", "<na>") or cell is None:
        return "(missing)"
    if text.casefold() in ("false", "true"):
        return text.casefold()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)  # "3.0" and "3,00" become "3".


def normalised_name(name: str) -> str:
    """Returns a column name for matching: case-folded, with each run of punctuation or spaces as `_`."""
    return re.sub(r"[\W_]+", "_", tidy(name).casefold()).strip("_")
