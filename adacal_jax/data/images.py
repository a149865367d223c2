"""Images of mixed sizes and modes, and folders of them with a subfolder a class."""

import collections
import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from adacal_jax.data.dataset import Dataset
from adacal_jax.errors import UserError
from adacal_jax.memory import check_fits

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")
_NOT_IMAGES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".html")
_MIXED_SIZE = 64
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def common_size(sizes: Iterable[tuple[int, int]], image_size: int | None) -> tuple[int, int]:
    """`image_size` squared if given; the images' own size if they share one; else at most 64×64."""
    if image_size is not None:
        return image_size, image_size
    distinct = set(sizes)
    if len(distinct) == 1:
        return distinct.pop()
    side = min(_MIXED_SIZE, max(map(min, distinct)))
    return side, side


def check_images_fit(count: int, size: tuple[int, int], channels: int) -> None:
    what = f"{count:,} images of {size[0]}×{size[1]}×{channels}"
    check_fits(
        count * size[0] * size[1] * channels, what, "Pass a smaller --image_size, or use fewer images."
    )


def to_array(image: Image.Image, size: tuple[int, int], grey: bool) -> np.ndarray:
    """uint8 `[H, W, C]`: upright, on white where transparent, scaled and cropped about the centre."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save them in an .npz")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if grey else "RGB")
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({error}). Mend it or move it away.") from error


def _is_litter(path: Path, root: Path) -> bool:
    return any(part.startswith(".") or part.lower() in _LITTER for part in path.relative_to(root).parts)


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and not _is_litter(path, root))


def _listing(root: Path) -> list[tuple[Path, str]]:
    """Each image under `root`, with its class."""
    found = []
    for folder in _subfolders(root):
        files = [p for p in sorted(folder.rglob("*")) if not p.is_dir() and not _is_litter(p, root)]
        files = [path for path in files if path.suffix.lower() not in _NOT_IMAGES]
        if not files:
            raise UserError(f"The class folder {folder} holds no images. Fill it or remove it.")
        found += [(path, folder.name) for path in files]
    if not found:
        raise UserError(f"{root} must hold a subfolder of images for each class.")
    return found


def load_folder(root: Path, image_size: int | None = None) -> Dataset:
    """Reads `root/CLASS/*`, or `root/{train,val,test}/CLASS/*`."""
    folders = {path.name.lower(): path for path in _subfolders(root)}
    roots = {split: folders[n] for split, names in _SPLIT_FOLDERS.items() for n in names if n in folders}
    if "train" not in roots or not _subfolders(roots["train"]):  # "train" may be a class, beside "bus".
        roots = {"train": root}
        inner = [tuple(path.name for path in _subfolders(folder)) for folder in folders.values()]
        if len(set(inner)) == 1 and len(inner[0]) > 1 and any("train" in name for name in folders):
            raise UserError(
                f"The subfolders of {root} look like splits, not classes. Name them train, val and test."
            )
    elif others := sorted(path.name for path in folders.values() if path not in roots.values()):
        warnings.warn(
            f"Of {root}, only train, val and test are read, and not {', '.join(others)}.", stacklevel=2
        )
    listings = {split: _listing(folder) for split, folder in roots.items()}

    kinds: collections.Counter[tuple[tuple[int, int], bool]] = collections.Counter()
    for path, _ in listings["train"]:
        with _opened(path) as image:
            kinds[image.size, image.mode != "P" and Image.getmodebase(image.mode) == "L"] += 1
    size, grey = common_size((size for size, _ in kinds), image_size), all(grey for _, grey in kinds)
    check_images_fit(sum(map(len, listings.values())), size, 1 if grey else 3)

    def read(listing: list[tuple[Path, str]]) -> tuple[np.ndarray, np.ndarray]:
        x = np.empty((len(listing), size[1], size[0], 1 if grey else 3), np.uint8)
        for row, (path, _) in enumerate(listing):
            with _opened(path) as image:
                x[row] = to_array(image, size, grey)
        return x, np.array([name for _, name in listing])

    splits = {split: read(listing) for split, listing in listings.items()}
    return Dataset(splits["train"], splits.get("test"), splits.get("val"), name=root.resolve().name)
