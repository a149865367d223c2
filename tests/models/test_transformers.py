"""Our features beside those of `transformers`, with each checkpoint's preprocessing."""

import json

import jax
import numpy as np
import pyarrow as pa
import pytest
import tiny
from PIL import Image
from safetensors import numpy as safetensors

from adacal_jax import Config
from adacal_jax.data.images.augment import standardize
from adacal_jax.data.text.encoder import Text
from adacal_jax.devices import Devices
from adacal_jax.errors import UserError
from adacal_jax.models import pretrained
from adacal_jax.models.network import network_for
from adacal_jax.runs.datasets import load_splits
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.state import Weights

TEXTS = ["Where is my card?", "", "Café 🙂 [PAD] refund, " * 5, "why " * 600]


@pytest.fixture
def peer():
    pytest.importorskip("torch").set_grad_enabled(False)
    yield pytest.importorskip("transformers")
    pytest.importorskip("torch").set_grad_enabled(True)


def our_features(source, x, input_type, size=None):
    network = network_for({"pretrained": str(source), "image_size": size, "precision": "float32"}, "cpu")
    pixels = {name: 255 * np.float32(getattr(network.card, name)) for name in ("mean", "std")}
    weights = Weights(
        {"backbone": network.variables["params"]}, {}, network.variables.get("statistics", pixels)
    )

    def features(weights, inputs):
        variables = {"params": weights.params["backbone"]}
        return network.backbone.apply(variables, standardize(inputs, weights.statistics), train=False)

    return Predictor(features, Devices.of(jax.devices()[:1]), 2, input_type)(weights, x)


@pytest.mark.parametrize(
    ("source", "limit"),
    [("sentence-transformers/all-MiniLM-L6-v2", 256), ("distilbert/distilbert-base-uncased", 512)],
)
def test_published_text_encoders(hub, peer, source, limit):
    text = Text(
        (pretrained.read_card(source).options["max_tokens"],), "int32", pretrained.read_tokenizer(source)
    )
    tokens = text.tokens(pa.array(TEXTS))
    batch = peer.AutoTokenizer.from_pretrained(source)(
        TEXTS, padding=True, truncation=True, max_length=limit, return_tensors="pt"
    )
    mask = batch["attention_mask"][..., None]
    hidden = peer.AutoModel.from_pretrained(source)(
        batch["input_ids"], batch["attention_mask"]
    ).last_hidden_state
    expected = ((hidden * mask).sum(1) / mask.sum(1)).numpy()
    if "MiniLM" in source:
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert (tokens.truncated, tokens.empty) == (1, 1)
    np.testing.assert_allclose(our_features(source, tokens.ids, text), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ("facebook/dinov2-small", None),
        ("facebook/dinov2-small", 100),
        ("google/vit-base-patch16-224", None),
        ("google/vit-base-patch16-224", 64),
    ],
)
def test_published_image_encoders(hub, peer, source, size, tmp_path):
    for k in range(12):
        (tmp_path / "ab"[k % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(k).integers(256, size=(6, 8, 3), dtype=np.uint8)
        image = Image.fromarray(pixels).resize((size, size) if size else (341, 290))
        image.save(tmp_path / "ab"[k % 2] / f"{k}.png")
    splits = load_splits(Config(dataset=str(tmp_path), pretrained=source, image_size=size))
    images = [Image.open(tmp_path / name) for name in splits.test.annotations.ids]
    options = {"do_resize": False, "do_center_crop": False} if size else {}
    processor = peer.BitImageProcessorPil if "dino" in source else peer.ViTImageProcessorPil
    pixels = processor.from_pretrained(source)(images, return_tensors="pt", **options)["pixel_values"]
    options = {} if "dino" in source else {"interpolate_pos_encoding": True}
    hidden = peer.AutoModel.from_pretrained(source)(pixels, **options).last_hidden_state.numpy()
    expected = np.hstack([hidden[:, 0], hidden[:, 1:].mean(1)]) if "dino" in source else hidden[:, 0]
    np.testing.assert_allclose(
        our_features(source, splits.test.x, splits.input_type, size), expected, atol=1e-3
    )


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "bert"])
def test_other_architectures_with_a_task_head(peer, kind, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = peer.AutoConfig.for_model(
        kind, vocab_size=20, max_position_embeddings=14, initializer_range=0.5, **sizes
    )
    model = peer.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(2, 20, size=(2, 12), dtype=np.int32)
    expected = model.base_model(pytest.importorskip("torch").tensor(ids)).last_hidden_state.mean(1)
    np.testing.assert_allclose(our_features(tmp_path, ids, Text((12,), "int32")), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"model_type": "mpnet"}, "is a mpnet"),
        ("config.json", {"num_hidden_layers": 1}, "also has 'encoder.layer.1"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2"}], "a Dense module"),
        ("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "pool"}], "max_tokens"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, name, content, cause):
    folder = tiny.text_encoder(tmp_path)
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"pooling_mode_max_tokens": true}')
    assert len(safetensors.load_file(folder / "model.safetensors")) == 37 and pretrained.read_variables(
        str(folder)
    )
    old = json.loads((folder / name).read_text()) if name == "config.json" else None
    (folder / name).write_text(json.dumps(old | content if old else content))
    with pytest.raises(UserError, match=cause):
        pretrained.read_variables(str(folder))
