"""The families of vision and text transformers, and how their checkpoints' settings are read."""

import jax.numpy as jnp

from adacal_jax._io.files import Json
from adacal_jax.errors import UserError
from adacal_jax.models.family import Card, Family, FineTuning, ReadJson
from adacal_jax.models.transformer import Encoder, Transformer
from adacal_jax.models.transformer_weights import convert_weights

_MAX_TOKENS = 512
_BILINEAR, _BICUBIC = 2, 3  # PIL's resampling filters.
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


def _require_supported(settings: Json) -> Json:
    """Returns `settings`, or raises if any of them differs from the only supported value, in `_FIXED`."""
    for name, value in _FIXED.items():
        if settings.get(name, value) != value:
            raise _not_implemented(f"{name}={settings[name]!r}")
    return settings


def _encoder(config: Json, positions: int, pooling: str) -> Encoder:
    """Reads an encoder's shape from `config.json`, after translating DistilBERT's keys to BERT's."""
    config = _require_supported(config) | {
        bert_key: config[key] for bert_key, key in _DISTILBERT_NAMES.items() if key in config
    }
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
    """Returns a square's side: 224 for 224, `{"height": 224, "width": 224}` or `{"shortest_edge": 224}`."""
    if isinstance(size, int):
        return size
    sides = {side for side in size.values() if side}  # An unused entry may be null.
    if len(sides) != 1:
        raise _not_implemented(f"the image size {size}")
    return sides.pop()


def _image_card(config: Json, read: ReadJson) -> Card:
    """Reads a ViT's or DINOv2's architecture from `config`, and its preprocessing from its own file."""
    if (processor := read("preprocessor_config.json")) is None:
        raise UserError(
            "This checkpoint has no preprocessor_config.json, which says how to prepare its images."
        )
    is_dino, patch_size = config["model_type"] == "dinov2", config["patch_size"]
    encoder = _encoder(
        config,
        positions=1 + (config["image_size"] // patch_size) ** 2,  # The class token, and the patches.
        pooling="first_and_mean" if is_dino else "first",
    )
    resample = _require_supported(processor).get("resample", _BILINEAR)
    if resample not in (_BILINEAR, _BICUBIC):
        raise _not_implemented(f"resample={resample}")
    # Two recipes are supported: resize the short side and crop the centre, or stretch to a square.
    size, is_cropped = processor["size"], processor.get("do_center_crop", False)
    keeps_aspect_ratio = isinstance(size, dict) and bool(size.get("shortest_edge"))
    if is_cropped != keeps_aspect_ratio:
        raise _not_implemented(f"size={size} with do_center_crop={is_cropped}")
    options = {
        "encoder": encoder._replace(patch_size=patch_size, layer_scale=is_dino)._asdict(),
        "images": {"bicubic": resample == _BICUBIC, "stretch": not is_cropped},
        "short_side": _side(size) if is_cropped else None,
    }
    return Card(
        architecture=config["model_type"],
        image_size=_side(processor["crop_size"] if is_cropped else size),
        mean=tuple(processor["image_mean"]),
        std=tuple(processor["image_std"]),
        options=options,
    )


def _pooling(read: ReadJson) -> tuple[str, bool]:
    """Returns the pooling ("mean" or "first"), and whether the pooled features are L2-normalised.

    Only a sentence-transformers model states these, in `modules.json`. Any other model takes the mean.
    `read(name)` returns the content of a checkpoint's JSON file, or None if it has no such file.
    """
    # From each module's class name to its folder, such as {"Pooling": "1_Pooling"}.
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json") or ()}
    if unsupported := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise _not_implemented(f"a {min(unsupported)} module")
    if "Pooling" not in modules:
        return "mean", "Normalize" in modules
    _require_supported(read("config_sentence_transformers.json") or {})
    settings = read(f"{modules['Pooling']}/config.json") or {}
    # The mode is given by name, or by flags such as `pooling_mode_mean_tokens: true`.
    modes = [
        name.removeprefix("pooling_mode_") for name, is_on in settings.items() if "mode_" in name and is_on
    ]
    mode = str(settings.get("pooling_mode", "+".join(modes)))
    our_names = {"mean_tokens": "mean", "mean": "mean", "cls_token": "first", "cls": "first"}
    if mode not in our_names:
        raise _not_implemented(f"the pooling {mode!r}")
    return our_names[mode], "Normalize" in modules


def _text_card(config: Json, read: ReadJson) -> Card:
    """Reads a text model's architecture, its pooling, and the most tokens that it takes."""
    # RoBERTa numbers positions from `pad_token_id + 1`, so the embeddings before that are never used.
    unused_positions = config["pad_token_id"] + 1 if config["model_type"].endswith("roberta") else 0
    pooling, unit_length = _pooling(read)
    positions = config["max_position_embeddings"] - unused_positions
    encoder = _encoder(config, positions, pooling)._replace(unit_length=unit_length)
    # A limit from sentence-transformers overrides the tokenizer's.
    max_tokens = _require_supported(read("sentence_bert_config.json") or {}).get("max_seq_length")
    max_tokens = max_tokens or (read("tokenizer_config.json") or {}).get("model_max_length", _MAX_TOKENS)
    options = {"encoder": encoder._asdict(), "max_tokens": int(min(max_tokens, positions))}
    return Card(architecture=config["model_type"], image_size=0, mean=(), std=(), options=options)


def _build(card: Card, image_size: int, precision: str, platform: str) -> Transformer:
    encoder = Encoder(**card.options["encoder"])
    if image_size < encoder.patch_size:
        raise UserError(f"image_size must be at least this model's patch size, {encoder.patch_size}.")
    return Transformer(encoder, image_size, jnp.dtype(precision))


VISION_TRANSFORMERS = Family(
    publisher="transformers'",
    key="model_type",
    architectures=("dinov2", "vit"),
    read_card=_image_card,
    build=_build,
    convert_weights=convert_weights,
    defaults=FineTuning(epochs=5, learning_rate=2e-5, from_probe=True),
)
TEXT_TRANSFORMERS = VISION_TRANSFORMERS._replace(
    architectures=("bert", "distilbert", "roberta", "xlm-roberta"),
    read_card=_text_card,
    defaults=FineTuning(epochs=4, augment="none", learning_rate=5e-5, from_probe=True),
)
