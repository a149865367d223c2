"""Writes a graph as one SQL query that appends the outputs to a table's rows.

Writing out every shared subexpression would make the query exponentially long. So each is computed once, as a
column in a chain of steps. The dialects differ in how they chain the steps and then drop those columns.
"""

import collections
import re
from collections.abc import Sequence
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
    """Orders the computation of terms (scalar SQL expressions) into steps (SELECTs that run in a chain).

    A term that is read from the table, used twice or output becomes a variable: a named column of one step.

    Attributes:
      output_variables: the names of the variables of each output.
      steps: the variables by step. Each needs only those of earlier steps.
      last_use: by a variable's name, the last step that reads it.
    """

    def __init__(self, outputs: list[list[Term]]):
        self._uses: collections.Counter[Term] = collections.Counter()
        self._variables: dict[Term, _Variable] = {}
        self.last_use: dict[str, int] = {}
        # First count each subexpression's uses, as one that is used twice gets a variable (a named column).
        self._count_uses([term for terms in outputs for term in terms])
        # Then define the outputs' variables and, recursively, those that they read. This fills `_variables`.
        self.output_variables = [[self._define_variable(term).name for term in terms] for terms in outputs]
        # Finally group the variables by step: the SELECT that computes them.
        num_steps = 1 + max(variable.step for variable in self._variables.values())
        self.steps = [[v for v in self._variables.values() if v.step == step] for step in range(num_steps)]
        # The results are read after the last step.
        self.last_use |= {name: num_steps for names in self.output_variables for name in names}

    def _count_uses(self, terms: Sequence[Term]) -> None:
        for term in terms:
            self._uses[term] += 1
            if self._uses[term] == 1:  # A shared term is computed once, so it uses its operands once.
                self._count_uses(term.operands)

    def _sql(self, term: Term, dependencies: list[_Variable]) -> str:
        """Returns the SQL of a scalar expression, and appends the variables that it reads to `dependencies`.

        The query is a chain of SELECTs, and a variable is a column that an earlier SELECT has computed.
        An operand is read from a variable, as `a + b` is in `(_cal1 * 2)`, or inlined: `((a + b) * 2)`.
        """
        operands = []
        for operand in term.operands:
            is_shared_formula = bool(operand.operands) and self._uses[operand] > 1
            # Only the first SELECT reads the user's table, so it must pass the cells on as variables.
            if operand.reads_table or is_shared_formula:
                dependencies.append(self._define_variable(operand))
                operands.append(dependencies[-1].name)
            else:
                operands.append(self._sql(operand, dependencies))
        return term.template.format(*operands) if operands else term.template

    def _define_variable(self, term: Term) -> _Variable:
        """Returns the term's variable. A new one goes in the first step after all those that it reads."""
        if term not in self._variables:
            dependencies: list[_Variable] = []
            sql = self._sql(term, dependencies)
            step = 1 + max((variable.step for variable in dependencies), default=-1)
            # The variables that it reads must last at least until this step.
            self.last_use |= {v.name: max(step, self.last_use.get(v.name, 0)) for v in dependencies}
            self._variables[term] = _Variable(f"_cal{len(self._variables) + 1}", sql, step)
        return self._variables[term]

    def new_columns_sql(self, step: int) -> str:
        return ", ".join(f"{variable.sql} AS {variable.name}" for variable in self.steps[step])

    def variable_names(self, before_step: int | None = None) -> list[str]:
        return [variable.name for variables in self.steps[:before_step] for variable in variables]


def _added_columns(outputs: Sequence[Output], values: list[list[str]]) -> str:
    """Returns the select list of the outputs, given the SQL of each output's `values`."""
    select_list = []
    for output, cells in zip(outputs, values, strict=True):
        if output.kind == "class_name":  # A class index becomes its name.
            cases = " ".join(f"WHEN {k} THEN {text(name)}" for k, name in enumerate(output.names))
            cells = [f"CASE {cells[0]} {cases} END"]
        elif output.kind == "label_list":
            # One flag per label. Those that apply are joined as "a|b", and SUBSTRING drops the first bar.
            pairs = zip(cells, output.names, strict=True)
            parts = (f"CASE WHEN {cell} THEN {text('|' + name)} ELSE '' END" for cell, name in pairs)
            cells = [f"SUBSTRING({' || '.join(parts)}, 2)"]
        select_list += [
            f"{expression} AS {identifier(name)}"
            for expression, name in zip(cells, output.columns, strict=True)
        ]
    return ", ".join(select_list)


def _chained_query(
    outputs: Sequence[Output], plan: _Plan, table: str, table_columns: str, renamed: dict[str, str]
) -> str:
    """For engines that can leave columns out of `*`: each step is a common table expression.

    It gives `WITH _cal_step0 AS (SELECT *, ... FROM table), _cal_step1 AS (...) SELECT columns, outputs ...`.
    `table_columns` is the select list of the table's own columns. If it is empty, the query returns them all,
    and `renamed` maps those that clash with an output to their new names.
    """
    steps = []
    for step in range(len(plan.steps)):
        previous = f"_cal_step{step - 1}" if step else f"{table} AS {SOURCE}"
        steps.append(f"_cal_step{step} AS (SELECT *, {plan.new_columns_sql(step)} FROM {previous})")
    if not table_columns:  # All but the steps' intermediate columns, with the clashing ones renamed.
        table_columns = f"* EXCEPT ({', '.join([*map(identifier, renamed), *plan.variable_names()])})"
        table_columns += "".join(
            f", {SOURCE}.{identifier(old)} AS {identifier(new)}" for old, new in renamed.items()
        )
    added = _added_columns(outputs, plan.output_variables)
    return (
        f"WITH {', '.join(steps)} SELECT {table_columns}, {added} FROM _cal_step{len(steps) - 1} AS {SOURCE}"
    )


def _subquery(plan: _Plan, select_list: str) -> str:
    """Returns a correlated subquery that computes `select_list` for one row of the outer query's table.

    Each of `plan.steps` becomes one SELECT, which computes intermediate columns ("variables") for later ones:
    `(WITH _cal_step0 AS (SELECT ...), _cal_step1 AS (SELECT ... FROM _cal_step0) SELECT ...)`.
    """
    ctes = []
    for step in range(len(plan.steps)):
        # A step passes on only those earlier variables that a later step, or the result, reads.
        still_needed = [name for name in plan.variable_names(before_step=step) if plan.last_use[name] > step]
        columns = ", ".join([*still_needed, plan.new_columns_sql(step)])
        source = f"FROM _cal_step{step - 1}" if step else ""
        # OFFSET stops the database from inlining the step, which would recompute a variable at every use.
        # SQLite allows OFFSET only after a LIMIT. A step has one row, so nothing is cut off.
        ctes.append(f"_cal_step{step} AS (SELECT {columns} {source} LIMIT 1 OFFSET 0)")
    return f"(WITH {', '.join(ctes)} SELECT {select_list} FROM _cal_step{len(ctes) - 1})"


def _postgres_query(outputs: Sequence[Output], plan: _Plan, table: str, table_columns: str) -> str:
    """Selects `table_columns` and the outputs. A lateral join keeps the steps' variables out of `table.*`."""
    return (
        f"SELECT {table_columns}, {_added_columns(outputs, plan.output_variables)} FROM {table} AS {SOURCE}, "
        f"LATERAL {_subquery(plan, '*')} AS _cal_results"
    )


def _sqlite_query(outputs: Sequence[Output], plan: _Plan, table: str, table_columns: str) -> str:
    """Selects `table_columns` and the outputs. SQLite has no lateral join, so JSON carries the results.

    For each row, a subquery returns JSON such as `[[[p0, p1], [decision]]]`. JSON_EACH unwraps the outermost
    array into one joined row, whose `_cal_results.value` is `[[p0, p1], [decision]]`. There, p1 is `$[0][1]`.
    """
    # One innermost array for each output. `MAX_SQL_CLASSES` keeps it within a function's 127 arguments.
    output_arrays = ", ".join(f"JSON_ARRAY({', '.join(names)})" for names in plan.output_variables)
    subquery = _subquery(plan, f"JSON_ARRAY(JSON_ARRAY({output_arrays}))")
    from_clause = f"FROM {table} AS {SOURCE}, JSON_EACH({subquery}) AS _cal_results"
    values = [
        [f"JSON_EXTRACT_SCALAR(_cal_results.value, '$[{i}][{j}]')" for j in range(len(names))]
        for i, names in enumerate(plan.output_variables)
    ]
    return f"SELECT {table_columns}, {_added_columns(outputs, values)} {from_clause}"


def _translated(query: str, dialect: str) -> str:
    """Translates the query from sqlglot's own dialect, and formats it with one column a line."""
    tree = sqlglot.parse_one(query)
    if dialect == "sqlite":  # It lacks GREATEST and LEAST, and sqlglot before version 30 mistranslates them.
        # Reversed, so that a nested call is replaced before the call around it.
        for call in reversed(list(tree.find_all(exp.Greatest, exp.Least))):
            name = "MAX" if isinstance(call, exp.Greatest) else "MIN"
            call.replace(exp.Anonymous(this=name, expressions=[call.this, *call.expressions]))
    if dialect == "snowflake":
        # It stores plain names in upper case, which a quoted name would have to match. So they lose their
        # quotes, except keywords, which need them and are put in upper case.
        for word in tree.find_all(exp.Identifier):
            if word.quoted and re.fullmatch(r"[A-Za-z_]\w*", word.name, re.ASCII):
                is_keyword = word.name.upper() in sqlglot.Dialect[dialect].tokenizer_class.KEYWORDS
                word.set("this", word.name.upper() if is_keyword else word.name)
                word.set("quoted", is_keyword)
    # Turn each column's expression into verbatim text, which the pretty-printer does not break up.
    for column in list(tree.find_all(exp.Alias)):
        line = column.this.sql(dialect)
        if "\n" not in line:  # Indenting would change a text with a line break.
            column.set("this", exp.var(line))
    return tree.sql(dialect, pretty=True) + "\n"


def _valid_names(names: Sequence[str], dialect: str) -> list[str]:
    """Makes column names legal and short enough for the dialect. If any then clash, all get a number."""
    if dialect == "bigquery":  # It allows 300 characters, which leaves room for a prefix or a number.
        names = [re.sub(r"\W", "_", name)[:280] for name in names]
    if dialect == "postgres":
        # It truncates names to 63 bytes, and the prefix "calibrated_" may take 11, which leaves 52. A long
        # name is cut to 46, to leave room for a number as well.
        names = [
            name if len(name.encode()) < 52 else name.encode()[:46].decode(errors="ignore") for name in names
        ]
    are_distinct = len(set(map(str.casefold, names))) == len(names)
    return list(names) if are_distinct else [f"{name}_{k}" for k, name in enumerate(names)]


def _renamed_columns(table_columns: Sequence[str], outputs: Sequence[Output]) -> dict[str, str]:
    """Returns a new name for each of the table's columns that clashes with an output: {"p": "input_p"}."""
    header = joined_header(  # The table's columns under their new names, and then the outputs'.
        given=table_columns, added=[name for output in outputs for name in output.columns], fold=str.casefold
    )
    return {old: new for old, new in zip(table_columns, header, strict=False) if old != new}


# The function that builds the query, for each dialect that lacks `SELECT * EXCEPT`.
_BUILDERS_WITHOUT_EXCEPT = {"postgres": _postgres_query, "sqlite": _sqlite_query}
DIALECTS = ("duckdb", *_BUILDERS_WITHOUT_EXCEPT, "spark", "databricks", "bigquery", "snowflake")


def sql_query(
    outputs: Sequence[Output], dialect: str, table: str, inputs: Sequence[str], keep: Sequence[str]
) -> tuple[str, list[str]]:
    """Returns a query that adds `outputs` as columns to a table's rows, and the names of those columns.

    Args:
      outputs: what to compute.
      dialect: one of `DIALECTS`.
      table: the table to read. Dots separate a schema from the table's name.
      inputs: the table's columns that the outputs are computed from.
      keep: the table's columns to return. Empty returns all.
    """
    if dialect not in DIALECTS:
        raise unknown("SQL dialect", dialect, DIALECTS)
    outputs = [output._replace(columns=_valid_names(output.columns, dialect)) for output in outputs]

    # If a table's column and an output are both named "p", the table's is returned as "input_p".
    known_columns = keep or inputs  # The table itself is not available, so only these can be checked.
    renamed = _renamed_columns(known_columns, outputs)
    # That is impossible with a plain `SELECT *`, so there the output becomes "calibrated_p" instead.
    selects_plain_star = not keep and dialect in _BUILDERS_WITHOUT_EXCEPT
    if renamed and selects_plain_star:
        outputs = [
            output._replace(columns=[f"calibrated_{name}" for name in output.columns]) for output in outputs
        ]

    plan = _Plan(output_terms(outputs, dialect))  # Splits the computation into a chain of SELECTs.
    table = ".".join(map(identifier, table.split(".")))
    # The select list of the kept columns. It is "" if `keep` is empty, and then all columns are returned.
    kept_sql = ", ".join(
        f"{SOURCE}.{identifier(name)} AS {identifier(renamed.get(name, name))}" for name in keep
    )
    if dialect in _BUILDERS_WITHOUT_EXCEPT:
        query = _BUILDERS_WITHOUT_EXCEPT[dialect](outputs, plan, table, kept_sql or f"{SOURCE}.*")
    else:
        query = _chained_query(outputs, plan, table, kept_sql, renamed)
    return _translated(query, dialect), [name for output in outputs for name in output.columns]
