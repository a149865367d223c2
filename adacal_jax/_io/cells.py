"""What a table's cell says, however it is spelled."""

import math
import re
import unicodedata

MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")
CERTAINLY_MISSING = ("", "nan", "#n/a", "<na>")  # "None" or "NA" can be a class, but not among numbers.
FEW_VALUES = 12  # A column of numbers with more is a quantity, and not a set of codes.
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.IGNORECASE)


def number(cell: str) -> float:
    """A cell's value, with decimal commas and percent signs understood; NaN if it is no number."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-").replace(",", ".")
    digits = text.removesuffix("%").strip()
    if not _NUMBER.fullmatch(digits):
        return math.nan
    return float(digits) / 100 if text.endswith("%") else float(digits)


def is_number(cell: str) -> bool:
    return not math.isnan(number(cell))


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING


def tidy(cell: object) -> str:
    """A name without stray spaces, or the apostrophe that keeps a spreadsheet from running it."""
    text = " ".join((cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).split())
    return re.sub(r"^'(?=[=+\-@])", "", unicodedata.normalize("NFC", text))


def canonical(label: object) -> str:
    """One spelling for 3, 3.0 and "3,0", and for TRUE and 1."""
    text = tidy(label)
    if text.casefold() in ("false", "true"):
        return str(int(text.casefold() == "true"))
    if text.isdecimal():
        return text.lstrip("0") or "0"
    value = number(text)
    if not math.isfinite(value) or text.endswith("%"):
        return text
    return str(int(value)) if value.is_integer() else text.replace(",", ".")


def category(cell: object) -> str:
    """As `canonical`, but codes such as 007 and 7 stay apart, and an empty cell has a name."""
    text = tidy(cell)
    if text.casefold() in ("", "nan", "<na>") or cell is None:
        return "(missing)"
    if text.casefold() in ("false", "true"):
        return text.casefold()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def key(name: str) -> str:
    """A column's name without its letter case and punctuation."""
    return re.sub(r"[\W_]+", "_", tidy(name).casefold()).strip("_")
