"""Maps the tensors of a `transformers` checkpoint to the parameters of `Transformer`."""

import re

import numpy as np
from chex import ArrayTree

from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.models.family import Card

# By architecture, the checkpoint's names for the layers of a block.
_BERT = {
    "query_key_value": "attention.self.query attention.self.key attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp_input": "intermediate.dense",
    "mlp_output": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_VIT = _BERT | {
    "query_key_value": "attention.attention.query attention.attention.key attention.attention.value",
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
}
_BLOCKS = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": {
        "query_key_value": "attention.q_lin attention.k_lin attention.v_lin",
        "attention_output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp_input": "ffn.lin1",
        "mlp_output": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    "vit": _VIT,
    "dinov2": _VIT
    | {"attention_norm": "norm1", "mlp_norm": "norm2", "mlp_input": "mlp.fc1", "mlp_output": "mlp.fc2"},
}
# Regular expressions that drop the model's prefix, and give older and DistilBERT names BERT's spelling.
_TO_BERT_NAMES = {
    r"^(bert|roberta|distilbert|vit|dinov2)\.": "",
    r"^transformer\.": "encoder.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}


class _TensorDict(dict[str, np.ndarray]):
    """The encoder's tensors, without any task head. Each is removed as it is used."""

    def __init__(self, tensors: dict[str, np.ndarray]):
        # Fill this dict with the checkpoint's encoder tensors, under the names that BERT uses.
        for name, tensor in tensors.items():
            for pattern, replacement in _TO_BERT_NAMES.items():
                name = re.sub(pattern, replacement, name)
            # Task heads have other prefixes. `(?!...)` drops the pretraining token and the index buffers.
            if re.match(r"(embeddings|encoder|layernorm)\.(?!mask_token|position_ids|token_type_ids)", name):
                self[name] = tensor

    def layer(self, *names: str) -> dict[str, np.ndarray]:
        """Pops a PyTorch layer's weight and bias, and returns them as Flax parameters.

        Several `names`, such as query, key and value, are fused into one layer by concatenating the outputs.
        """
        weight = np.concatenate([self.pop(f"{name}.weight") for name in names])
        bias = np.concatenate([self.pop(f"{name}.bias") for name in names])
        if weight.ndim == 1:  # A layer norm.
            return {"scale": weight, "bias": bias}
        # A dense layer's [out, in] becomes [in, out].
        # The patch convolution's [out, in, H, W] becomes [H * W * in, out].
        kernel = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T
        return {"kernel": np.ascontiguousarray(kernel), "bias": bias}


def convert_weights(card: Card, checkpoint: dict[str, np.ndarray]) -> dict[str, ArrayTree]:
    """Converts a checkpoint's tensors to Flax variables, and raises if any tensor is left over.

    The weights go in `params`, except a text model's word embeddings, which stay frozen in `statistics`.
    """
    # `tensors.layer(*names)` pops those layers, and returns their parameters joined into one Flax layer's.
    tensors, encoder = _TensorDict(checkpoint), card.options["encoder"]
    params: dict = {}
    for index in range(encoder["depth"]):
        prefix = f"encoder.layer.{index}"
        block: dict = {}
        for our_name, their_names in _BLOCKS[card.architecture].items():
            # "query_key_value" has three names, separated by spaces. The others have one.
            full_names = [f"{prefix}.{name}" for name in their_names.split()]
            block[our_name] = tensors.layer(*full_names)
        params[f"block{index}"] = block
        if encoder["layer_scale"]:
            block["attention_scale"] = tensors.pop(f"{prefix}.layer_scale1.lambda1")
            block["mlp_scale"] = tensors.pop(f"{prefix}.layer_scale2.lambda1")
    variables: dict = {"params": params}
    if card.reads_text:
        # RoBERTa never uses its first position embeddings, so only the last are kept.
        positions = tensors.pop("embeddings.position_embeddings.weight")[-encoder["positions"] :]
        # Every token is in segment 0, so its embedding is folded into the positions. DistilBERT has none.
        first_segment = tensors.pop("embeddings.token_type_embeddings.weight", np.zeros(1, np.float32))[0]
        params |= {"positions": positions + first_segment, "norm": tensors.layer("embeddings.LayerNorm")}
        variables["statistics"] = {"embeddings": tensors.pop("embeddings.word_embeddings.weight")}
    else:
        params |= {
            "positions": tensors.pop("embeddings.position_embeddings")[0],
            "class_token": tensors.pop("embeddings.cls_token").ravel(),
            "patches": tensors.layer("embeddings.patch_embeddings.projection"),
            "norm": tensors.layer("layernorm"),
        }
    if tensors:  # Every tensor that was used has been removed.
        raise UserError(f"This is not a plain {card.architecture}: it also has {listed(sorted(tensors), 3)}.")
    return variables
