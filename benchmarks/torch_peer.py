"""The same networks and recipe in PyTorch: channels_last, data and augmentation on the device."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def conv_norm(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def vgg11() -> list[nn.Module]:
    layers, widths = [], [3, 64, 128, 256, 256, 512, 512, 512, 512]
    for i in range(8):
        layers += (
            conv_norm(widths[i], widths[i + 1]) + [nn.MaxPool2d(2)] * (i in (0, 1, 3, 5, 7)) + [nn.ReLU(True)]
        )
    return [*layers, nn.Flatten(), nn.Linear(512, 100)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int):
        super().__init__()
        first, second = conv_norm(inputs, width, 1), conv_norm(width, width, 3, stride)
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
    mean, std, alpha = x.float().mean((0, 1, 2)), x.float().std((0, 1, 2)), torch.tensor(0.05, device=device)
    span, images = torch.arange(32, device=device), torch.arange(batch, device=device)[:, None, None]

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
