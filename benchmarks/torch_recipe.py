"""The `adacal` recipe in PyTorch: Muon, steered augmentation, averaged weights and the mirror image."""

import copy
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch_peer import vgg11


def distorted(images: torch.Tensor, strength: float) -> torch.Tensor:
    """Flips and shifts `[B, C, H, W]` pixels in [0, 1], and gives some one TrivialAugment operation."""
    count, like = len(images), {"device": images.device}
    level = (torch.rand(count, **like) < strength) * (2 * torch.rand(count, **like) - 1)
    levels = functional.one_hot(torch.randint(13, (count,), **like), 13) * level[:, None]
    rotate, shear_x, shear_y, across, down = levels.T[:5]
    brightness, colour, contrast, sharpness, posterize, solarize, stretch = levels.T[
        5:12, :, None, None, None
    ]
    low, high = images.amin((2, 3), True), images.amax((2, 3), True)
    images = (
        images
        + brightness * images
        + colour * (images - images.mean(1, True))
        + contrast * (images - images.mean((1, 2, 3), True))
        + sharpness * (images - functional.avg_pool2d(images, 3, 1, 1))
    )
    images = torch.where(stretch != 0, (images - low) / (high - low).clamp(1e-3), images)
    shades = 2 ** (8 - 6 * posterize.abs()).round()
    images = torch.where(posterize != 0, (images * shades).floor() / shades, images).clamp(0, 1)
    images = torch.where(images > 1 - solarize.abs(), 1 - images, images)

    cos, sin = (math.radians(135) * rotate).cos(), (math.radians(135) * rotate).sin()
    shift_x, shift_y = torch.randint(-2, 3, (2, count), **like) / 16
    mirror = 2 * torch.randint(2, (count,), **like) - 1
    warp = torch.stack(
        [mirror * cos, -sin - shear_x, across + shift_x, sin + shear_y, cos, down + shift_y], 1
    )
    grid = functional.affine_grid(warp.view(-1, 2, 3), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, "nearest", "reflection", align_corners=False)


def mixed(images: torch.Tensor, strength: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Applies mixup or CutMix to some images. Returns them, their partners and the partners' shares."""
    count, like = len(images), {"device": images.device}
    share = (torch.rand(count, 1, **like) < strength - 0.5) * torch.rand(count, 1, **like)
    side, positions = share.sqrt(), (torch.arange(32, **like) + 0.5) / 32
    start = torch.rand(2, count, 1, **like) * (1 - side)
    rows, columns = (positions >= start) & (positions < start + side)
    is_cut = torch.rand(count, 1, 1, **like) < 0.5
    weight = torch.where(is_cut, rows[:, :, None] & columns[:, None], share[:, None])[:, None]
    partners = torch.randperm(count, **like)
    return images.lerp(images[partners], weight), partners, weight.mean((1, 2, 3))


def orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps, on the Gram matrix as in ours, for a matrix no taller than it is wide."""
    x = matrix / (matrix.norm() + 1e-8)
    identity = torch.eye(len(x), device=x.device)
    gram, product = x @ x.T, identity
    for _ in range(5):
        factor = 3.4445 * identity + torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        gram, product = factor @ gram @ factor, factor @ product
    return product @ x


def log_temperature(logits: torch.Tensor, labels: torch.Tensor) -> float:
    low, high = math.log(0.01), math.log(100)
    for _ in range(26):
        middle = (low + high) / 2
        slope = ((logits / math.exp(middle)).softmax(1) * logits).sum() - logits.gather(
            1, labels[:, None]
        ).sum()
        low, high = (middle, high) if slope > 0 else (low, middle)
    return middle


def epochs(
    name: str, data: dict, batch: int, precision: str, compiled: bool, folder: Path
) -> Callable[[], None]:
    """As `torch_peer.epochs`, for `adacal` on VGG11. The learning rate is constant, which costs the same."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*vgg11()).to(device, memory_format=torch.channels_last)
    average = copy.deepcopy(model)
    kernels = [p for p in model.parameters() if p.ndim == 4][1:]
    norms, momenta = [p.detach().norm() for p in kernels], [torch.zeros_like(p) for p in kernels]
    others = [p for p in model.parameters() if all(p is not kernel for kernel in kernels)]
    adam = torch.optim.Adam(others, 0.001, (0.9, 0.99), fused=True)
    x, y, val_x, val_y = (torch.from_numpy(np.array(a)).to(device) for a in (*data["train"], *data["val"]))
    x, val_x = x.permute(0, 3, 1, 2), val_x.permute(0, 3, 1, 2)
    mean, std = x.float().mean((0, 2, 3), True) / 255, x.float().std((0, 2, 3), keepdim=True) / 255
    strength, step = 0.0, 0

    def logits(network: nn.Module, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            return network(((images - mean) / std).contiguous(memory_format=torch.channels_last)).float()

    @torch.no_grad()
    def update() -> None:
        adam.step()
        for kernel, norm, momentum in zip(kernels, norms, momenta, strict=True):
            nesterov = kernel.grad.lerp(momentum.lerp_(kernel.grad, 0.1), 0.9).permute(0, 2, 3, 1)
            direction = orthogonalized(nesterov.flatten(1)).view(nesterov.shape).permute(0, 3, 1, 2)
            kernel.sub_(direction * (0.001 * norm / direction.norm()))
            kernel.mul_(norm / kernel.norm())
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.lerp_(new, 9 / (10 + step))

    def epoch() -> None:
        nonlocal strength, step
        for rows in torch.randperm(len(y), device=device)[: len(y) // batch * batch].split(batch):
            images, partners, share = mixed(distorted(x[rows] / 255, strength), strength)
            found = logits(model, images)
            own, other = (
                functional.cross_entropy(found, k, reduction="none") for k in (y[rows], y[rows][partners])
            )
            model.zero_grad()
            own.lerp(other, share).mean().backward()
            update()
            step += 1
        with torch.no_grad():
            average.train()
            for part in x[:1024].split(batch):  # Batch norm's statistics, for the averaged weights.
                logits(average, part / 255)
            average.eval()
            parts = [
                logits(average, part / 255) + logits(average, part.flip(3) / 255)
                for part in val_x.split(batch)
            ]
            strength = min(max(strength + log_temperature(torch.cat(parts) / 2, val_y), 0), 1.5)
        torch.save(
            [model.state_dict(), average.state_dict(), adam.state_dict(), momenta], folder / "checkpoint.pt"
        )

    return epoch
