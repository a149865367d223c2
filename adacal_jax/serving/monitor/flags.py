"""The options of the `monitor` command. Each field is a flag of the same name."""

import dataclasses

from adacal_jax._io.settings import checked, setting
from adacal_jax.errors import UserError
from adacal_jax.serving.flags import InputFlags


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorFlags(InputFlags):
    output: str = setting("adacal_monitor", "The folder for report.html and monitor.json.")
    time_column: str | None = setting(
        None, "The column of dates, or of period names such as a year. Default: all rows are one period."
    )
    period: str | None = setting(
        None, "How to group dates. Default: month, or day within one month.", choices=("day", "week", "month")
    )
    period_rows: int | None = setting(None, "Instead of --time_column: this many rows a period.", least=1)
    label_column: str | None = setting(
        None, "The true labels, empty where not yet known. Default: the column that had them when fitting."
    )
    label_columns: list[str] | None = setting(None, "For multi-label scores: a 0/1 column for each label.")
    labels: str | None = setting(
        None, "A table of labels that came later, to join to --input by --id_column."
    )
    id_column: str | None = setting(None, "The column of row IDs, in both --input and --labels.")
    feature_columns: list[str] | None = setting(
        None, "The input columns to watch for drift. Default: all that --reference has too.", accumulates=True
    )
    weight_column: str | None = setting(None, "The column of sample weights. Default: as when fitting.")
    group_column: str | None = setting(None, "The column of group IDs. Default: as when fitting.")
    fail_if: list[str] | None = setting(
        None,
        "Exit with status 3 if one of these holds in any period, e.g. 'drift>0,estimated.accuracy<80%'. "
        "The prefix latest. looks at the last period only.",
        accumulates=True,
    )

    def __post_init__(self) -> None:
        fields = {field.name: field for field in dataclasses.fields(self)}
        checked(fields["period"], self.period)  # Raises unless it is None, "day", "week" or "month".
        checked(fields["period_rows"], self.period_rows)  # Raises unless it is None or a positive integer.
        if self.time_column and self.period_rows:
            raise UserError("Give --time_column or --period_rows, not both.")
        if self.period and not self.time_column:
            raise UserError("--period needs the column of dates: --time_column.")
