import pandas as pd
import pytest
import tiny

from adacal_jax import Config
from adacal_jax.runs.datasets import load_splits


@pytest.mark.filterwarnings("ignore:These columns")
@pytest.mark.parametrize("form", ["{:,.2f}", "${:.0f}"])
def test_amounts_with_separators_or_a_currency_are_not_dropped_as_free_text(form):
    frame = pd.DataFrame(tiny.loans(200))
    frame["income"] = frame["income"].fillna(5000).map(form.format)
    with pytest.raises(ValueError, match="'income' seems to hold amounts"):
        load_splits(Config(), frame)
    features = load_splits(Config(ignore_columns="income,w,customer"), frame).input_type.preprocessing[
        "features"
    ]
    assert [feature["column"] for feature in features] == ["region"]
