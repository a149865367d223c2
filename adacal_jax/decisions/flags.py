"""The flags that ask for a decision rule, shared by `evaluate` and training."""

import dataclasses

import numpy as np

from adacal_jax._io.files import local_path
from adacal_jax._io.settings import checked, setting
from adacal_jax.decisions.costs import from_costs
from adacal_jax.decisions.fitting import unfitted_rule
from adacal_jax.decisions.rule import Rule
from adacal_jax.errors import UserError
from adacal_jax.predictions.tasks import Binary, MultiLabel, Task

_GUARANTEE_FLAGS = ("max_error", "min_precision", "min_recall")
_THRESHOLD_FLAGS = (*_GUARANTEE_FLAGS, "maximize")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecisionFlags:
    cost_false_negative: float | None = setting(None, "Decide by costs: that of a missed positive.", above=0)
    cost_false_positive: float | None = setting(None, "Decide by costs: that of a false alarm.", above=0)
    costs: str | None = setting(
        None, "Decide by a table of costs: a row per true class, and a column per decision.", is_path=True
    )
    cost_referral: float | None = setting(None, "With costs: the cost of referring a case to a person.")
    max_error: float | None = setting(
        None, "Decide with a guaranteed error rate, and refer the less confident cases.", above=0, below=1
    )
    min_precision: float | None = setting(None, "Decide with a guaranteed precision.", above=0, below=1)
    min_recall: float | None = setting(None, "Decide with a guaranteed recall.", above=0, below=1)
    maximize: str | None = setting(None, "Decide with the best threshold for this metric.", choices=("f1",))
    certainty: float = setting(0.95, "The confidence level of a guarantee.", above=0, below=1)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(DecisionFlags):
            checked(field, getattr(self, field.name))
        if (self.cost_false_negative is None) != (self.cost_false_positive is None):
            raise UserError("Give both --cost_false_negative and --cost_false_positive.")
        if len(given := self._rule_flags_given()) > 1:
            raise UserError(f"--{given[0]} and --{given[1]} ask for different decision rules. Choose one.")
        if self.cost_referral is not None and self.costs is None and self.cost_false_negative is None:
            raise UserError(
                "--cost_referral needs the costs of mistakes: --cost_false_negative and "
                "--cost_false_positive, or --costs."
            )

    @property
    def asks_for_rule(self) -> bool:
        return bool(self._rule_flags_given())

    def _rule_flags_given(self) -> list[str]:
        return [
            name
            for name in ("cost_false_negative", "costs", *_THRESHOLD_FLAGS)
            if getattr(self, name) is not None
        ]

    def requested_rule(self, task: Task, repeated_id: str | None = None) -> Rule | None:
        """Returns the rule that the flags ask for, or None. Its thresholds are not fitted yet.

        Args:
          task: the classes.
          repeated_id: the name of an ID column with repeated values, whose rows may not be independent.
        """
        if not self.asks_for_rule:
            return None
        (flag,) = self._rule_flags_given()  # `__post_init__` allows only one.
        problems = []
        # Every rule but these two depends on which class is the positive one.
        if isinstance(task, Binary) and not task.is_positive_known and flag not in ("costs", "max_error"):
            classes = " or ".join(map(repr, task.class_names))
            problems.append(f"Say which class --{flag} is about, {classes}, with --positive_label.")
        if repeated_id and flag in _GUARANTEE_FLAGS:
            problems.append(
                f"Some rows share their {repeated_id!r}, and a guarantee needs independent rows. Name it "
                "with --group_column, or with --ignore_columns if those rows are independent."
            )
        if problems:
            raise UserError(" ".join(problems))
        if not task.can_be_calibrated:  # The data has only top-1 confidences.
            if flag == "max_error":  # It needs no rule: the report gives a threshold on the confidence.
                return None
            raise UserError(f"--{flag} needs the probability of every class, and not only the top one's.")
        if flag in _THRESHOLD_FLAGS:
            return unfitted_rule(task, flag, getattr(self, flag), self.certainty)
        rule = from_costs(
            self._cost_matrix(task), referral=self.cost_referral, multilabel=isinstance(task, MultiLabel)
        )
        return dataclasses.replace(rule, positive=task.positive)

    def _cost_matrix(self, task: Task) -> np.ndarray:
        """Returns `[K, K]` costs, by true class and decision, from `--costs` or the two binary costs."""
        multilabel = isinstance(task, MultiLabel)
        if self.costs is not None:
            from adacal_jax.decisions.cost_table import read_costs  # Imported late: it loads pyarrow.

            if multilabel:
                raise UserError(
                    "For multi-label scores give --cost_false_negative and --cost_false_positive."
                )
            return read_costs(local_path(self.costs, "--costs"), task)
        if len(task.class_names) > 2 and not multilabel:
            raise UserError(
                f"--cost_false_negative is for two classes, but there are {len(task.class_names)}. "
                "Give a table of costs with --costs."
            )
        matrix = np.array([[0, self.cost_false_positive], [self.cost_false_negative, 0]])
        # That has the negative class first. Reverse both axes if the positive class is class 0.
        return matrix if task.positive == 1 else matrix[::-1, ::-1]
