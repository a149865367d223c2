"""Our MLP beside calibrated boosted trees, on census rows: python benchmarks/tables.py DATA_FOLDER

Both train on 20,000 rows of drift/employment_reference.parquet, and are scored on the others.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

import adacal_jax
from adacal_jax import metrics
from adacal_jax.sklearn import CalibratedClassifier

census = pd.read_parquet(Path(sys.argv[1], "drift/employment_reference.parquet")).sample(
    frac=1, random_state=0
)
features = [name for name in census if name.isupper()]
train, test = census[:20_000], census[20_000:]
trees = CalibratedClassifier(HistGradientBoostingClassifier(random_state=0)).fit(
    train[features], train["employed"]
)
with tempfile.TemporaryDirectory() as folder:
    census[-100:][[*features, "employed"]].to_parquet(
        f"{folder}/test.parquet"
    )  # So that no training row is held out for it.
    settings = {"label_column": "employed", "test_data": f"{folder}/test.parquet", "workdir": f"{folder}/run"}
    config = adacal_jax.Config(method="averaged_mix", progress=False, report=False, **settings)
    mlp = adacal_jax.train(config, train[[*features, "employed"]]).predict(test, calibrated=True)
for name, probs in (("Boosted trees", trees.predict_proba(test[features])), ("Our MLP", mlp)):
    labels = test["employed"].to_numpy()
    print(f"{name}: accuracy {metrics.accuracy(probs, labels):.2%}, NLL {metrics.nll(probs, labels):.4f}")
