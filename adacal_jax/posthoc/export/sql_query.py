"""Writes a graph as one SQL query that appends the outputs to a table's rows.

Writing out every shared subexpression would make the query exponentially long. So each is computed once, as a
column in a chain of steps. The dialects differ in how they chain the steps and then drop those columns.
"""

import collections
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from adacal_jax._io.extras import needs_extra
from adacal_jax._io.tables.writing import joined_header
from adacal_jax.errors import unknown
from adacal_jax.posthoc.export.graph import Output
from adacal_jax.posthoc.export.sql_terms import SOURCE, Term, identifier, output_terms, text

with needs_extra("sql", "sqlglot"):
    import sqlglot
    from sqlglot import exp


class _Variable(NamedTuple):
    name: str
    sql: str
    step: int


class _Plan:
    """Makes a variable of each term that is read from the table, used twice or output.

    Attributes:
      results: the names of the variables of each output.
      steps: the variables by step. Each needs only those of earlier steps.
      last_use: by a variable's name, the last step that reads it.
    """

    def __init__(self, outputs: list[list[Term]]):
        self._uses: collections.Counter[Term] = collections.Counter()
        self._variables: dict[Term, _Variable] = {}
        self.last_use: dict[str, int] = {}
        for term in (term for terms in outputs for term in terms):
            self._count(term)
        self.results = [[self._variable(term).name for term in terms] for terms in outputs]
        count = 1 + max(variable.step for variable in self._variables.values())
        self.steps = [[v for v in self._variables.values() if v.step == step] for step in range(count)]
        self.last_use |= {name: count for names in self.results for name in names}

    def _count(self, term: Term) -> None:
        self._uses[term] += 1
        for operand in term.operands if self._uses[term] == 1 else ():
            self._count(operand)

    def _sql(self, term: Term, read: list[_Variable]) -> str:
        """Returns a term's text, and appends the variables that it reads to `read`."""
        operands = []
        for operand in term.operands:
            is_shared_formula = bool(operand.operands) and self._uses[operand] > 1
            if operand.reads_table or is_shared_formula:  # Only the first step can see the table.
                read.append(self._variable(operand))
                operands.append(read[-1].name)
            else:
                operands.append(self._sql(operand, read))
        return term.template.format(*operands) if operands else term.template

    def _variable(self, term: Term) -> _Variable:
        if term not in self._variables:
            read: list[_Variable] = []
            sql = self._sql(term, read)
            step = 1 + max((variable.step for variable in read), default=-1)
            self.last_use |= {v.name: max(step, self.last_use.get(v.name, 0)) for v in read}
            self._variables[term] = _Variable(f"_cal{len(self._variables) + 1}", sql, step)
        return self._variables[term]

    def definitions(self, step: int) -> list[str]:
        return [f"{variable.sql} AS {variable.name}" for variable in self.steps[step]]

    def names(self, before: int | None = None) -> list[str]:
        return [variable.name for variables in self.steps[:before] for variable in variables]


def _added_columns(outputs: Sequence[Output], plan: _Plan, read: Callable[[str], str] = str) -> list[str]:
    """Returns the select list of the outputs. `read` maps a variable's name to an expression for it."""
    values = []
    for output, variables in zip(outputs, plan.results, strict=True):
        cells = list(map(read, variables))
        if output.kind == "name":
            cases = " ".join(f"WHEN {k} THEN {text(name)}" for k, name in enumerate(output.names))
            cells = [f"CASE {cells[0]} {cases} END"]
        elif output.kind == "names":
            pairs = zip(cells, output.names, strict=True)
            parts = (f"CASE WHEN {cell} THEN {text('|' + name)} ELSE '' END" for cell, name in pairs)
            cells = [f"SUBSTRING({' || '.join(parts)}, 2)"]
        values += [f"{x} AS {identifier(name)}" for x, name in zip(cells, output.columns, strict=True)]
    return values


def _chained_query(
    outputs: Sequence[Output], plan: _Plan, table: str, kept: str | None, renamed: dict[str, str]
) -> str:
    """For engines that can leave columns out of `*`: each step is a common table expression."""
    sources = [f"{table} AS {SOURCE}", *(f"_cal_step{step}" for step in range(len(plan.steps)))]
    steps = ", ".join(
        f"{sources[step + 1]} AS (SELECT *, {', '.join(plan.definitions(step))} FROM {sources[step]})"
        for step in range(len(plan.steps))
    )
    if kept is None:
        kept = f"* EXCEPT ({', '.join([*map(identifier, renamed), *plan.names()])})"
        kept += "".join(f", {SOURCE}.{identifier(old)} AS {identifier(new)}" for old, new in renamed.items())
    added = ", ".join(_added_columns(outputs, plan))
    return f"WITH {steps} SELECT {kept}, {added} FROM {sources[-1]} AS {SOURCE}"


def _subquery(plan: _Plan, results: str) -> str:
    """Returns a correlated subquery that selects `results` for one row of the table."""
    steps = []
    for step in range(len(plan.steps)):
        live = [name for name in plan.names(step) if plan.last_use[name] > step]
        columns = ", ".join([*live, *plan.definitions(step)])
        source = f"FROM _cal_step{step - 1}" if step else ""
        # OFFSET stops the planner from inlining the step.
        steps.append(f"_cal_step{step} AS (SELECT {columns} {source} LIMIT 1 OFFSET 0)")
    return f"(WITH {', '.join(steps)} SELECT {results} FROM _cal_step{len(steps) - 1})"


def _postgres_query(outputs: Sequence[Output], plan: _Plan, table: str, kept: str) -> str:
    added = ", ".join(_added_columns(outputs, plan))
    return f"SELECT {kept}, {added} FROM {table} AS {SOURCE}, LATERAL {_subquery(plan, '*')} AS _cal_results"


def _sqlite_query(outputs: Sequence[Output], plan: _Plan, table: str, kept: str) -> str:
    """SQLite has no lateral join, so the subquery hands its results over as a JSON array."""
    results = [name for names in plan.results for name in names]
    arrays = ", ".join(f"JSON_ARRAY({', '.join(results[k : k + 100])})" for k in range(0, len(results), 100))

    def read(name: str) -> str:  # A function takes at most 127 arguments, hence the nested arrays.
        return "JSON_EXTRACT_SCALAR(_cal_results.value, '$[{}][{}]')".format(
            *divmod(results.index(name), 100)
        )

    added = ", ".join(_added_columns(outputs, plan, read))
    subquery = _subquery(plan, f"JSON_ARRAY(JSON_ARRAY({arrays}))")
    return f"SELECT {kept}, {added} FROM {table} AS {SOURCE}, JSON_EACH({subquery}) AS _cal_results"


def _translated(query: str, dialect: str) -> str:
    """Translates the query, and formats it with one column a line."""
    tree = sqlglot.parse_one(query)
    if dialect == "sqlite":  # It has neither function, and sqlglot before version 30 mistranslates both.
        for call in reversed(list(tree.find_all(exp.Greatest, exp.Least))):
            name = "MAX" if isinstance(call, exp.Greatest) else "MIN"
            call.replace(exp.Anonymous(this=name, expressions=[call.this, *call.expressions]))
    if dialect == "snowflake":  # It keeps plain names in upper case, which a quoted name would have to match.
        for word in tree.find_all(exp.Identifier):
            if word.quoted and re.fullmatch(r"[A-Za-z_]\w*", word.name, re.ASCII):
                is_keyword = word.name.upper() in sqlglot.Dialect[dialect].tokenizer_class.KEYWORDS
                word.set("this", word.name.upper() if is_keyword else word.name)
                word.set("quoted", is_keyword)
    for column in list(tree.find_all(exp.Alias)):
        if "\n" not in (line := column.this.sql(dialect)):  # Indenting would change a text with a line break.
            column.set("this", exp.var(line))
    return tree.sql(dialect, pretty=True) + "\n"


def _valid_names(names: Sequence[str], dialect: str) -> list[str]:
    """Respells column names that the dialect forbids or would cut. If two then clash, all get a number."""
    if dialect == "bigquery":
        names = [re.sub(r"\W", "_", name)[:280] for name in names]
    if dialect == "postgres":  # It keeps 63 bytes, and a prefix or a number may be added.
        names = [
            name if len(name.encode()) < 52 else name.encode()[:46].decode(errors="ignore") for name in names
        ]
    are_distinct = len(set(map(str.casefold, names))) == len(names)
    return list(names) if are_distinct else [f"{name}_{k}" for k, name in enumerate(names)]


_WITHOUT_EXCEPT = {"postgres": _postgres_query, "sqlite": _sqlite_query}
DIALECTS = ("duckdb", *_WITHOUT_EXCEPT, "spark", "databricks", "bigquery", "snowflake")


def sql_query(
    outputs: Sequence[Output], dialect: str, table: str, inputs: Sequence[str], keep: Sequence[str]
) -> tuple[str, list[str]]:
    """Returns the query, and the names of the columns that it adds.

    Args:
      outputs: what to compute.
      dialect: one of `DIALECTS`.
      table: the table to read. Dots separate a schema from the table's name.
      inputs: the columns that the graph reads. One that is named like an output gets the prefix `input_`.
        Where the dialect cannot rename a column of `*`, the output gets the prefix `calibrated_` instead.
      keep: the table's columns to return. Empty returns all.
    """
    if dialect not in DIALECTS:
        raise unknown("SQL dialect", dialect, DIALECTS)
    outputs = [output._replace(columns=_valid_names(output.columns, dialect)) for output in outputs]
    added = [name for output in outputs for name in output.columns]
    titles = dict(zip(keep or inputs, joined_header(keep or inputs, added, str.casefold), strict=False))
    renamed = {old: new for old, new in titles.items() if old != new}
    kept = ", ".join(f"{SOURCE}.{identifier(name)} AS {identifier(titles[name])}" for name in keep)
    plan = _Plan(output_terms(outputs, dialect))
    table = ".".join(map(identifier, table.split(".")))
    if dialect in _WITHOUT_EXCEPT:
        if renamed and not keep:
            outputs = [x._replace(columns=[f"calibrated_{name}" for name in x.columns]) for x in outputs]
        query = _WITHOUT_EXCEPT[dialect](outputs, plan, table, kept or f"{SOURCE}.*")
    else:
        query = _chained_query(outputs, plan, table, kept or None, renamed)
    return _translated(query, dialect), [name for output in outputs for name in output.columns]
