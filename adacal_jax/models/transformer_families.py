"""The families of vision and text transformers, and how their checkpoints' settings are read."""

import jax.numpy as jnp

from adacal_jax._io.files import Json
from adacal_jax.errors import UserError
from adacal_jax.models.family import Card, Family, FineTuning, ReadJson
from adacal_jax.models.transformer import Encoder, Transformer
from adacal_jax.models.transformer_weights import convert_weights

_MAX_TOKENS = 512
# Settings for which only one value is implemented. It is also their default.
_FIXED = {
    "hidden_act": "gelu",
    "activation": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "use_swiglu_ffn": False,
    "qkv_bias": True,
    "num_channels": 3,
    "auto_map": None,
    "quantization_config": None,
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "default_prompt_name": None,
    "do_lower_case": False,
    "truncate_dim": None,
}
_DISTILBERT_NAMES = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_dropout_prob": "dropout",
}


def _not_implemented(what: str) -> UserError:
    return UserError(f"This checkpoint has {what}, which is not supported.")


def _checked(settings: Json) -> Json:
    for name, value in _FIXED.items():
        if settings.get(name, value) != value:
            raise _not_implemented(f"{name}={settings[name]!r}")
    return settings


def _encoder(config: Json, positions: int, pooling: str) -> Encoder:
    config = _checked(config) | {ours: config[x] for ours, x in _DISTILBERT_NAMES.items() if x in config}
    width = config["hidden_size"]
    return Encoder(
        width=width,
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        mlp_width=int(width * config["mlp_ratio"]) if "mlp_ratio" in config else config["intermediate_size"],
        epsilon=config.get("layer_norm_eps", 1e-12),
        positions=positions,
        pooling=pooling,
        dropout=config.get("hidden_dropout_prob", 0.0),
    )


def _side(size: int | Json) -> int:
    if isinstance(size, int):
        return size
    if len(sides := {side for side in size.values() if side}) != 1:
        raise _not_implemented(f"the image size {size}")
    return sides.pop()


def _image_card(config: Json, read: ReadJson) -> Card:
    if (processor := read("preprocessor_config.json")) is None:
        raise UserError(
            "This checkpoint has no preprocessor_config.json, which says how to prepare its images."
        )
    is_dino, patch = config["model_type"] == "dinov2", config["patch_size"]
    encoder = _encoder(
        config, 1 + (config["image_size"] // patch) ** 2, "first_and_mean" if is_dino else "first"
    )
    if (resample := _checked(processor).get("resample", 2)) not in (2, 3):  # PIL's bilinear and bicubic.
        raise _not_implemented(f"resample={resample}")
    size, is_cropped = processor["size"], processor.get("do_center_crop", False)
    keeps_shape = isinstance(size, dict) and bool(size.get("shortest_edge"))
    if is_cropped != keeps_shape:
        raise _not_implemented(f"size={size} with do_center_crop={is_cropped}")
    options = {
        "encoder": encoder._replace(patch_size=patch, layer_scale=is_dino)._asdict(),
        "images": {"bicubic": resample == 3, "stretch": not is_cropped},
        "short_side": _side(size) if is_cropped else None,
    }
    side = _side(processor["crop_size"] if is_cropped else size)
    return Card(
        config["model_type"], side, tuple(processor["image_mean"]), tuple(processor["image_std"]), options
    )


def _pooling(read: ReadJson) -> tuple[str, bool]:
    """Returns a sentence-transformers model's pooling, and whether it normalises. Others take the mean."""
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json") or ()}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise _not_implemented(f"a {min(others)} module")
    if "Pooling" not in modules:
        return "mean", "Normalize" in modules
    _checked(read("config_sentence_transformers.json") or {})
    settings = read(f"{modules['Pooling']}/config.json") or {}
    modes = [name.removeprefix("pooling_mode_") for name, x in settings.items() if "mode_" in name and x]
    mode = str(settings.get("pooling_mode", "+".join(modes)))
    if mode not in (known := {"mean_tokens": "mean", "mean": "mean", "cls_token": "first", "cls": "first"}):
        raise _not_implemented(f"the pooling {mode!r}")
    return known[mode], "Normalize" in modules


def _text_card(config: Json, read: ReadJson) -> Card:
    # RoBERTa's positions start after its padding token.
    unused = config["pad_token_id"] + 1 if config["model_type"].endswith("roberta") else 0
    pooling, unit_length = _pooling(read)
    encoder = _encoder(config, config["max_position_embeddings"] - unused, pooling)._replace(
        unit_length=unit_length
    )
    stated = _checked(read("sentence_bert_config.json") or {}).get("max_seq_length")
    stated = stated or (read("tokenizer_config.json") or {}).get("model_max_length", _MAX_TOKENS)
    options = {"encoder": encoder._asdict(), "max_tokens": int(min(stated, encoder.positions))}
    return Card(config["model_type"], 0, (), (), options)


def _build(card: Card, image_size: int, precision: str, platform: str) -> Transformer:
    encoder = Encoder(**card.options["encoder"])
    if image_size < encoder.patch_size:
        raise UserError(f"image_size must be at least this model's patch size, {encoder.patch_size}.")
    return Transformer(encoder, image_size, jnp.dtype(precision))


VISION_TRANSFORMERS = Family(
    "transformers'",
    "model_type",
    ("dinov2", "vit"),
    _image_card,
    _build,
    convert_weights,
    FineTuning(epochs=5, learning_rate=2e-5, from_probe=True),
)
TEXT_TRANSFORMERS = VISION_TRANSFORMERS._replace(
    architectures=("bert", "distilbert", "roberta", "xlm-roberta"),
    read_card=_text_card,
    defaults=FineTuning(epochs=4, augment="none", learning_rate=5e-5, from_probe=True),
)
