"""The latency of deciding one text, beside sentence-transformers with scikit-learn.

    pip install sentence-transformers && python benchmarks/latency.py BANKING77_FOLDER

Both fit a logistic regression on all-MiniLM-L6-v2's features. They then take turns on 300 test texts, after
one pass to warm up. Ours also calibrates, applies a rule, and checks that the text is familiar.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

import adacal_jax


def main() -> None:
    train, test = (pd.read_csv(next(Path(sys.argv[1]).glob(f"*{x}*.csv"))) for x in ("train", "test"))
    train, texts = train.sample(2000, random_state=0), test.text.sample(300, random_state=0)
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    head = LogisticRegression().fit(encoder.encode(list(train.text)), train.category)
    with tempfile.TemporaryDirectory() as workdir:
        columns = {"text_column": "text", "label_column": "category"}
        config = adacal_jax.Config(workdir=workdir, max_error=0.1, progress=False, report=False, **columns)
        deciders = {
            "run.decide": adacal_jax.train(config, train).decide,
            "sentence-transformers": lambda text: head.predict_proba(encoder.encode([text])),
        }
        seconds = {name: [] for name in deciders}
        for _ in range(3):
            for name, decide in deciders.items():
                for text in texts:
                    start = time.perf_counter()
                    decide(text)
                    seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        median, slow = 1000 * np.quantile(times[len(texts) :], [0.5, 0.95])
        print(f"{name}: median {median:.1f} ms, 95th percentile {slow:.1f} ms")


if __name__ == "__main__":
    main()
