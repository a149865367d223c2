"""The same networks and recipe in PyTorch: channels_last, data and augmentation on the device."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional


def conv_norm(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def vgg11() -> list[nn.Module]:
    layers, widths = [], [3, 64, 128, 256, 256, 512, 512, 512, 512]
    for i in range(8):
        pool = [nn.MaxPool2d(2)] if i in (0, 1, 3, 5, 7) else []
        layers += [*conv_norm(widths[i], widths[i + 1]), *pool, nn.ReLU(True)]
    return [*layers, nn.Flatten(), nn.Linear(512, 100)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int):
        super().__init__()
        first = conv_norm(inputs, width, 1)
        second = conv_norm(width, width, 3, stride)
        self.body = nn.Sequential(
            *first, nn.ReLU(True), *second, nn.ReLU(True), *conv_norm(width, 4 * width, 1)
        )
        self.shortcut = nn.Sequential(
            *(conv_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else [])
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet50() -> list[nn.Module]:
    layers, inputs = [*conv_norm(3, 64), nn.ReLU(True)], 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for i in range(depth):
            layers.append(Bottleneck(inputs, 64 << stage, 2 if stage and not i else 1))
            inputs = 256 << stage
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 100)]


def epochs(
    name: str, data: dict, batch: int, precision: str, compiled: bool, folder: Path
) -> Callable[[], None]:
    """A function that trains an epoch of adaptive label smoothing, validates, steers and saves."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model = nn.Sequential(*{"vgg11": vgg11, "resnet50": resnet50}[name]()).to(
        device, memory_format=torch.channels_last
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    forward = torch.compile(model) if compiled else model
    x, y, val_x, val_y = (torch.from_numpy(np.array(a)).to(device) for a in (*data["train"], *data["val"]))
    mean = x.float().mean((0, 1, 2))
    std = x.float().std((0, 1, 2))
    alpha = torch.tensor(0.05, device=device)
    span = torch.arange(32, device=device)
    images = torch.arange(batch, device=device)[:, None, None]

    def logits(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            return forward(((pixels - mean) / std).permute(0, 3, 1, 2)).float()

    def augmented(pixels: torch.Tensor) -> torch.Tensor:
        rows, columns = torch.randint(9, (2, batch, 1), device=device) + span
        columns = torch.where(torch.rand(batch, 1, device=device) < 0.5, columns.flip(1), columns)
        return functional.pad(pixels, (0, 0, 4, 4, 4, 4))[images, rows[:, :, None], columns[:, None]]

    def epoch() -> None:
        model.train()
        for rows in torch.randperm(len(y), device=device)[: len(y) // batch * batch].split(batch):
            log_probs = logits(augmented(x[rows])).log_softmax(1)
            loss = (1 - alpha) * functional.nll_loss(log_probs, y[rows]) - alpha * log_probs.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            confidence, predicted = torch.cat([logits(part) for part in val_x.split(batch)]).softmax(1).max(1)
            alpha.add_(0.5 * (confidence - (predicted == val_y).float()).mean()).clamp_(0, 1)
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "checkpoint.pt")

    return epoch


class Basic(Bottleneck):
    def __init__(self, inputs: int, width: int, stride: int):
        nn.Module.__init__(self)
        self.body = nn.Sequential(
            *conv_norm(inputs, width, 3, stride), nn.ReLU(True), *conv_norm(width, width)
        )
        self.shortcut = nn.Sequential(*(conv_norm(inputs, width, 1, stride) if stride > 1 else []))


def resnet18() -> list[nn.Module]:
    layers = [*conv_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for stage in range(4):
        layers += [Basic(inputs, 64 << stage, 2 if stage else 1), Basic(64 << stage, 64 << stage, 1)]
        inputs = 64 << stage
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10)]


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder: Path):
        self.paths = sorted(folder.glob("*/*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        image = ImageOps.fit(Image.open(self.paths[row]).convert("RGB"), (224, 224), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(image)), int(self.paths[row].parent.name)


def fine_tuning_epochs(
    name: str, data: dict, batch: int, precision: str, compiled: bool, folder: Path
) -> Callable[[], None]:
    """As `epochs`, for ResNet-18 under AdamW with a DataLoader. Random weights cost the same."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*resnet18()).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05, fused=True)
    forward = torch.compile(model) if compiled else model
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    train = torch.utils.data.DataLoader(
        Photos(data["folder"] / "train"), batch, shuffle=True, drop_last=True, **workers
    )
    val = torch.utils.data.DataLoader(Photos(data["folder"] / "val"), batch, **workers)

    def logits(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            return forward(((pixels.to(device) - 116.0) / 57).permute(0, 3, 1, 2)).float()

    def epoch() -> None:
        model.train()
        for pixels, labels in train:
            pixels = torch.where(torch.rand(batch, 1, 1, 1) < 0.5, pixels.flip(2), pixels)
            optimizer.zero_grad()
            functional.cross_entropy(logits(pixels), labels.to(device), label_smoothing=0.05).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            torch.cat([logits(pixels) for pixels, _ in val]).softmax(1).max().item()
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "checkpoint.pt")

    return epoch
