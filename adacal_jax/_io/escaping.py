"""Escaping user-supplied text for CSV, Markdown and LaTeX."""

import re

from adacal_jax._io.cells import is_number

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "\N{MINUS SIGN}": "$-$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*|\[\]~$]
    | (?<![^\W_]) _  # An underscore with no letter or digit before it. [^\W_] is a letter or a digit.
    | _ (?![^\W_])   # An underscore with no letter or digit after it.
    """,
    re.VERBOSE,
)


def csv_text(text: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would otherwise evaluate the text as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number(text) else text


def markdown_text(text: str) -> str:
    """Escapes Markdown and HTML syntax, and collapses the text to one line."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    # Put a backslash before each special character: _a* becomes \_a\*, but snake_case stays as it is.
    return _MARKDOWN_SYNTAX.sub(lambda match: "\\" + match[0], text)


def latex_text(text: str) -> str:
    """Escapes LaTeX's special characters, and collapses the text to one line."""
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
