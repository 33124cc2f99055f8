"""Reading a directory of images, with a subdirectory for each class."""

import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd

from fsbench import InputError

from .options import quote_names
from .raw_data import MAX_ARRAY_BYTES, MAX_IMAGE_COUNT, RawData, require_at_most

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
#: Names of directories that hold a split. The first that occurs is the test set.
_SPLIT_NAMES = ("test", "testing", "val", "valid", "validation", "train", "training")


def list_files(directory: Path) -> list[Path]:
    """List the files of at most four levels below `directory`, without hidden ones. Links are followed."""
    paths = (path for pattern in ("*", "*/*", "*/*/*", "*/*/*/*") for path in directory.glob(pattern))
    visible = (
        p
        for p in paths
        if not any(part.startswith((".", "__MACOSX")) for part in p.relative_to(directory).parts)
    )
    files = list(itertools.islice(filter(Path.is_file, visible), MAX_IMAGE_COUNT + 1))
    if len(files) > MAX_IMAGE_COUNT:
        raise InputError(f"the number of files in {directory} must be at most {MAX_IMAGE_COUNT}")
    return sorted(files)


def read_images(directory: Path, side: int) -> RawData:
    all_files = list_files(directory)
    files = [file for file in all_files if file.suffix.lower() in _IMAGE_SUFFIXES]
    parts = [file.relative_to(directory).parts for file in files]
    top_names = {part[0].lower() for part in parts}
    depth = int(top_names <= set(_SPLIT_NAMES))
    if not depth and (
        split := next((p for p in parts if len(p) > 2 and re.search("(?i)train|test", p[0])), None)
    ):
        raise InputError(
            f"{directory / split[0]} looks like a split and not a class. {directory} must hold either the classes, "
            f"or only directories named train, test and val, but has {quote_names(sorted(top_names))}"
        )
    if unlabelled := next(
        (file for file, part in zip(files, parts, strict=True) if len(part) < depth + 2), None
    ):
        raise InputError(
            f"{unlabelled} has no class: put each image in a subdirectory that is named after its class"
        )
    if not files:
        raise InputError(
            f"{directory} has no images ({', '.join(_IMAGE_SUFFIXES)}) in a subdirectory for each class"
        )
    require_at_most("images × 3 × task.image_size²", len(files) * 3 * side**2, MAX_ARRAY_BYTES)
    test_name = min(top_names, key=_SPLIT_NAMES.index) if depth and len(top_names) > 1 else None
    skipped = sorted({file.suffix or file.name for file in set(all_files) - set(files)})
    return RawData(
        np.stack([read_image(file, side) for file in files]),
        pd.Series([part[depth] for part in parts], name="subdirectory", dtype=object),
        np.array([part[0].lower() == test_name for part in parts]) if test_name else None,
        (f"skipped {len(all_files) - len(files)} file(s) of types {quote_names(skipped)}",) * bool(skipped),
    )


def read_image(path: Path, side: int) -> np.ndarray:
    """Return uint8 RGB pixels (side, side, 3), upright, with white behind any transparency."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # Pillow's conversion would clip at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("its 32-bit pixels have no defined range")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable image ({error})") from error
