"""Transformers beside PyTorch: python benchmarks/backbones.py WHAT BANKING77_FOLDER

It needs `pip install sentence-transformers`. The folder holds banking77_train.csv and banking77_test.csv.

features: examples a second once compiled, as the median of three rounds in which the contenders take turns.
job: whole processes, from the CSV files to a calibrated model's test metrics.
small: the probe from ten rows a class.
unfamiliar: 20 of the intents are left out of training, and are then told apart from the others.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"


def _race(name: str, count: int, ours: Callable[[], object], peer: Callable[[], object]) -> None:
    def seconds(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    first, *rounds = [(seconds(ours), seconds(peer)) for _ in range(4)]
    ours_time, peer_time = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: {count / ours_time:.0f} a second, PyTorch {count / peer_time:.0f}, ratio "
        f"{statistics.median(b / a for a, b in rounds):.2f}; compiling takes {first[0] - ours_time:.1f} s",
        flush=True,
    )


def features(data: Path, _: Path) -> None:
    import jax
    import pyarrow as pa
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModel

    from adacal_jax._cli.process import disable_cpu_async_dispatch, keep_freed_memory
    from adacal_jax.data.images.augment import standardize
    from adacal_jax.data.images.encoder import Images
    from adacal_jax.data.text.encoder import Text
    from adacal_jax.devices import Devices
    from adacal_jax.models.network import network_for
    from adacal_jax.models.pretrained import read_tokenizer
    from adacal_jax.training.predictor import Predictor
    from adacal_jax.training.state import Weights

    keep_freed_memory(), disable_cpu_async_dispatch(), torch.set_grad_enabled(False)

    def extractor(source: str, input_type: object) -> Callable:
        devices = Devices.of(jax.devices())
        network = network_for(
            {"pretrained": source, "image_size": 98, "precision": "float32"}, devices.platform
        )
        weights = Weights(
            {"backbone": network.variables["params"]}, {}, network.variables.get("statistics", {})
        )

        def features(weights, inputs):
            variables = {"params": weights.params["backbone"]}
            return network.backbone.apply(variables, standardize(inputs, weights.statistics), train=False)

        return functools.partial(Predictor(features, devices, 32, input_type), devices.put(weights))

    texts = pd.read_csv(data / "banking77_test.csv")["text"].tolist()[::2]
    text = Text((256,), "int32", read_tokenizer(TEXT_MODEL))
    ours, peer = extractor(TEXT_MODEL, text), SentenceTransformer(TEXT_MODEL)
    _race("Texts", len(texts), lambda: ours(text.tokens(pa.array(texts)).ids), lambda: peer.encode(texts))
    images = np.random.default_rng(0).normal(size=(256, 98, 98, 3)).astype(np.float32)
    ours, peer = (
        extractor(IMAGE_MODEL, Images((98, 98, 3), "float32")),
        AutoModel.from_pretrained(IMAGE_MODEL),
    )
    batches = torch.tensor(images).permute(0, 3, 1, 2).split(32)
    _race("Images at 98 pixels", len(images), lambda: ours(images), lambda: [peer(x) for x in batches])


def peer_job(data: Path, _: Path) -> None:
    from sentence_transformers import SentenceTransformer
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
    from sklearn.metrics import log_loss

    train, test = (pd.read_csv(data / f"banking77_{name}.csv") for name in ("train", "test"))
    encoder = SentenceTransformer(TEXT_MODEL)
    x, x_test = (encoder.encode(frame["text"].tolist()) for frame in (train, test))
    search = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000).fit(x, train["category"])
    head = LogisticRegression(C=float(np.ravel(search.C_)[0]), max_iter=1000)
    model = CalibratedClassifierCV(head, method="temperature", ensemble=False).fit(x, train["category"])
    nll = log_loss(test["category"], model.predict_proba(x_test))
    print(f"Accuracy {model.score(x_test, test['category']):.2%}, NLL {nll:.4f}")


def _probe(train: Path, test: Path, scratch: Path, *flags: str) -> list[str]:
    files = [f"--dataset={train}", f"--test_data={test}", f"--workdir={scratch}/run"]
    settings = ["--text_column=text", "--label_column=category", "--method=linear_probe", "--noprogress"]
    return [sys.executable, "-m", "adacal_jax.main", *files, *settings, *flags]


def job(data: Path, scratch: Path) -> None:
    ours = _probe(data / "banking77_train.csv", data / "banking77_test.csv", scratch)
    for name, command in (("Ours", ours), ("The peer", [sys.executable, __file__, "peer_job", str(data)])):
        start = time.perf_counter()
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)


def small(data: Path, scratch: Path) -> None:
    train = pd.read_csv(data / "banking77_train.csv").groupby("category").sample(10, random_state=0)
    train.to_csv(scratch / "train.csv", index=False)
    subprocess.run(_probe(scratch / "train.csv", data / "banking77_test.csv", scratch), check=True)


def unfamiliar(data: Path, scratch: Path) -> None:
    train, test = (pd.read_csv(data / f"banking77_{name}.csv") for name in ("train", "test"))
    left_out = np.random.default_rng(0).permutation(sorted(set(train["category"])))[:20]
    train[~train["category"].isin(left_out)].to_csv(scratch / "train.csv", index=False)
    test[~test["category"].isin(left_out)].to_csv(scratch / "test.csv", index=False)
    test[test["category"].isin(left_out)].to_csv(scratch / "others.csv", index=False)
    ood = f"--ood={scratch}/others.csv"
    subprocess.run(_probe(scratch / "train.csv", scratch / "test.csv", scratch, ood), check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure = {f.__name__: f for f in (features, job, peer_job, small, unfamiliar)}[sys.argv[1]]
        measure(Path(sys.argv[2]), Path(folder))
