"""Expands a graph of arrays into scalar SQL expressions, in sqlglot's own dialect."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.extras import needs_extra
from adacal_jax.posthoc.export.graph import InputSpec, Node, Output

with needs_extra("sql", "sqlglot"):
    from sqlglot import exp

SOURCE = "input_rows"  # The alias of the user's table.
_TEMPLATES = {
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "divide": "({} / {})",
    "negative": "(-{})",
    "abs": "ABS({})",
    "floor": "FLOOR({})",
    "exp": "EXP({})",
    "log": "LN({})",
    "maximum": "GREATEST({}, {})",
    "minimum": "LEAST({}, {})",
    "where": "CASE WHEN {} THEN {} ELSE {} END",
    "less": "({} < {})",
    "less_equal": "({} <= {})",
    "and": "({} AND {})",
    "or": "({} OR {})",
    "not": "(NOT {})",
    "isnan": "({} IS NULL)",
}
_TERMS_PER_SUM = 25  # Engines limit the depth of an expression, so a long sum is nested.


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A scalar expression: `template.format(*operands)`, or just `template` if it has no operands."""

    template: str
    operands: tuple["Term", ...] = ()
    reads_table: bool = False


def identifier(name: str) -> str:
    return exp.to_identifier(name, quoted=True).sql()


def text(value: str) -> str:
    return exp.Literal.string(value).sql()


def _literal(value: float | bool) -> str:
    """Spells a number with an exponent, without which some engines would take it for a decimal."""
    if isinstance(value, bool):
        return str(value).upper()
    if math.isnan(value):
        return "NULL"
    digits = repr(float(value)).removesuffix(".0")
    digits += "" if "e" in digits else "e0"
    return f"({digits})" if digits.startswith("-") else digits  # Negating it must not give "--", a comment.


def _number_column(name: str, dialect: str) -> str:
    cell = f"{SOURCE}.{identifier(name)}"
    value = f"CAST({cell} AS DOUBLE)"
    # SQLite casts any text to a number, and an empty cell to 0. A cell that differs from its cast gets NULL.
    return f"CASE WHEN {cell} = {value} THEN {value} END" if dialect == "sqlite" else value


def _category_column(spec: InputSpec) -> str:
    """Returns SQL for the code of a cell's category.

    A cell is matched ignoring its case and outer spaces. Engines fold case differently beyond ASCII, so such
    spellings are first matched exactly.
    """

    def lookup(cell: str, codes: dict[str, int], otherwise: object) -> str:
        cases = " ".join(f"WHEN {text(spelling)} THEN {code}" for spelling, code in codes.items())
        return f"CASE {cell} {cases} ELSE {otherwise} END" if codes else str(otherwise)

    cell = f"COALESCE(CAST({SOURCE}.{identifier(spec.columns[0])} AS TEXT), '')"
    exact = {spelling: code for spelling, code in spec.index_by_text.items() if not spelling.isascii()}
    lowered = {spelling.lower().strip(" "): code for spelling, code in spec.index_by_text.items()}
    return lookup(
        cell, exact, otherwise=lookup(f"LOWER(TRIM({cell}))", lowered, otherwise=spec.unknown_index)
    )


class _Expander:
    """Turns each node into an object array of terms. Equal terms are one object."""

    def __init__(self, dialect: str):
        self._dialect = dialect
        self._term = functools.cache(Term)  # The same arguments give the same object.

    def _elementwise(self, template: str, *operands: np.ndarray) -> np.ndarray:
        """Fills in `template` for each element of the arrays of terms, which are broadcast together."""
        return np.frompyfunc(lambda *terms: self._term(template, terms), nin=len(operands), nout=1)(*operands)

    def _constants(self, values: np.ndarray) -> np.ndarray:
        terms = [self._term(_literal(value)) for value in values.ravel().tolist()]
        return np.array(terms).reshape(values.shape)

    def _reduce(self, op: str, terms: Sequence[Term]) -> Term:
        """Returns the "sum", "max" or "min" of the terms, such as `(a + b + c)` or `GREATEST(a, b, c)`."""
        if len(terms) == 1:
            return terms[0]
        if len(terms) > _TERMS_PER_SUM:  # Engines limit an expression's depth, so reduce in chunks.
            starts = range(0, len(terms), _TERMS_PER_SUM)
            return self._reduce(op, [self._reduce(op, terms[k : k + _TERMS_PER_SUM]) for k in starts])
        function, separator = {"sum": ("", " + "), "max": ("GREATEST", ", "), "min": ("LEAST", ", ")}[op]
        placeholders = separator.join(["{}"] * len(terms))
        return self._term(f"{function}({placeholders})", tuple(terms))

    def _reduce_last_axis(self, op: str, values: np.ndarray) -> np.ndarray:
        return np.array([self._reduce(op, row) for row in values.reshape(-1, values.shape[-1])])

    def _table_lookup(self, table: np.ndarray, index_terms: np.ndarray) -> np.ndarray:
        """Returns SQL expressions for `table[index]`, given an object array of those for the indices.

        `table` is an array of constants. The result has the shape `[*index_terms.shape, table's columns]`,
        and a 1-D table is one column. The column [7, 5, 7] gives `CASE index WHEN 1 THEN 5 ELSE 7 END`.
        """
        columns = []
        for column in table.reshape(len(table), -1).T.tolist():
            commonest = statistics.mode(column)
            cases = " ".join(
                f"WHEN {k} THEN {_literal(entry)}" for k, entry in enumerate(column) if entry != commonest
            )
            if cases:  # The "{}" is the placeholder for the index's SQL.
                template = "CAST(CASE {} " + cases + " ELSE " + _literal(commonest) + " END AS DOUBLE)"
            else:  # All the entries are equal, so the index is not needed.
                template = f"CAST({_literal(commonest)} AS DOUBLE)"
            columns.append(self._elementwise(template, index_terms))
        return np.stack(columns, -1)

    def expand(self, node: Node, operands: list[np.ndarray]) -> np.ndarray:
        """Translates the array operation `node` into a scalar SQL expression per element of its result.

        The result and `operands` are NumPy object arrays of such expressions (`Term`s). For example, "add"
        turns `[a, b]` and `[c, d]` into `[(a + c), (b + d)]`. The caller reshapes the result.
        """
        if node.op == "numbers":  # Reads numeric columns of the SQL table.
            cells = (_number_column(name, self._dialect) for name in node.data.columns)
            return np.array([self._term(cell, reads_table=True) for cell in cells])
        if node.op == "category":  # Reads one column of the SQL table, as the index of its category.
            return np.array([self._term(_category_column(spec=node.data), reads_table=True)])
        if node.op == "constant":
            return self._constants(values=node.data)
        if node.op == "gather":  # Rearranges the operands' elements, by fixed positions in `node.data`.
            return np.concatenate([terms.ravel() for terms in operands])[node.data]
        if node.op == "take":  # Indexes the constant array `node.data`, by indices that the query computes.
            return self._table_lookup(node.data, index_terms=operands[0])
        if node.op == "matmul":  # `operand @ node.data`: `[..., 1, in]` times `[out, in]`, summed over `in`.
            weights = self._constants(node.data.T)
            return self._reduce_last_axis(
                "sum", self._elementwise(_TEMPLATES["multiply"], operands[0][..., None, :], weights)
            )
        if node.op in ("sum", "max", "min"):
            return self._reduce_last_axis(node.op, operands[0])
        return self._elementwise(_TEMPLATES[node.op], *operands)


def output_terms(outputs: Sequence[Output], dialect: str) -> list[list[Term]]:
    """Translates the outputs' array operations to SQL: one scalar `Term` for each element of each output."""
    expander = _Expander(dialect)

    @functools.cache  # A node that several others read is expanded once.
    def terms(node: Node) -> np.ndarray:
        return expander.expand(node, list(map(terms, node.inputs))).reshape(node.shape)

    return [terms(output.node).ravel().tolist() for output in outputs]
