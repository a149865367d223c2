import json

import huggingface_hub
import huggingface_hub.errors
import jax
import numpy as np
import pytest
from safetensors import numpy as safetensors

from adacal_jax.models import pretrained
from adacal_jax.models.hub import checkpoint_file


def layer(conv, norm):
    statistics = {
        f"{norm}.{name}": np.ones(1, "f") for name in ("weight", "bias", "running_mean", "running_var")
    }
    return statistics | {f"{conv}.weight": np.ones((1, 1, 1, 1), "f")}


def pytorch_features(weights, images):
    """timm's ResNet, from PyTorch's own operations."""
    torch = pytest.importorskip("torch")
    ops, weights = torch.nn.functional, {name: torch.tensor(array) for name, array in weights.items()}

    def layer(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = ops.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return ops.batch_norm(
            x, *(weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        )

    x = ops.max_pool2d(layer(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted(
        name.removesuffix(".conv1.weight") for name in weights if name.endswith(".conv1.weight")
    ):
        stride, y = 2 if block.endswith(".0") and block != "layer1.0" else 1, x
        for i, step in enumerate((1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1), 1):
            y = layer(y.relu(), f"{block}.conv{i}", f"{block}.bn{i}", step)
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return x.mean((2, 3)).numpy()


@pytest.mark.parametrize(("name", "size"), [("resnet18", 224), ("resnet50", 64)])
def test_our_logits_are_pytorchs(hub, name, size):
    pytest.importorskip("torch")
    source = hub.replace("resnet18", name)
    weights = safetensors.load_file(checkpoint_file(source, "model.safetensors"))
    images = np.random.default_rng(0).normal(size=(2, size, size, 3)).astype(np.float32)
    expected = pytorch_features(weights, images) @ weights["fc.weight"].T
    assert pretrained.read_card(source)[:4] == (name, 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    for platform in ("cpu", "tpu"):
        apply = jax.jit(
            pretrained.family_of(name).build(pretrained.read_card(source), size, "float32", platform).apply,
            static_argnames="train",
        )
        with jax.default_matmul_precision("highest"):
            features = np.asarray(apply(pretrained.read_variables(source), images, train=False))
        np.testing.assert_allclose(features @ weights["fc.weight"].T, expected, atol=1e-3)


def test_what_cannot_be_read_is_named(tmp_path):
    inputs = {"input_size": [3, 224, 224], "mean": [0] * 3, "std": [1] * 3}
    for content, cause in (
        ({"model_type": "resnet"}, "is a resnet"),
        ({"architecture": "vit_base", "pretrained_cfg": inputs}, "is a vit_base"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=cause):
            pretrained.read_card(str(tmp_path))
    with pytest.raises(ValueError, match="Pickles are never loaded"):
        pretrained.read_variables(str(tmp_path))
    (tmp_path / "model.safetensors").write_text("cut")
    with pytest.raises(ValueError, match="damaged"):
        pretrained.read_variables(str(tmp_path))
    with pytest.raises(ValueError, match="neither a folder nor a name"):
        pretrained.read_card("resnet18")


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"model_args": {"output_stride": 8}}, {}, "model_args .*'output_stride'"),
        ({}, {"layer1.0.se.fc1.weight": np.zeros(1, "f")}, "also has the tensors 'layer1.0.se.fc1.weight'"),
        ({}, layer("layer1.2.conv1", "layer1.2.bn1"), "plain resnet18: it also has the tensors 'layer1.2."),
    ],
)
def test_a_checkpoint_of_another_network_is_refused(tmp_path, config, tensors, cause):
    inputs = {"input_size": [3, 32, 32], "mean": [0] * 3, "std": [1] * 3}
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": "resnet18", "pretrained_cfg": inputs} | config)
    )
    safetensors.save_file(layer("conv1", "bn1") | tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        pretrained.read_variables(str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("GatedRepoError", "gated"),
        ("RepositoryNotFoundError", "spelling"),
        ("EntryNotFoundError", "no such file"),
    ],
)
def test_a_hub_error_names_its_cause_and_a_revision_is_passed_on(monkeypatch, kind, cause):
    def download(name, file, revision):
        assert (name, revision) == ("timm/resnet18", "v2")
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=cause):
        pretrained.read_card("timm/resnet18@v2")
