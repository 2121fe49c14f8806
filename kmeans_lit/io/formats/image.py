"""An image, with a row for each pixel."""

from pathlib import Path

import numpy as np
from PIL import Image

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats import parsing
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.io.source import Source


def open_image(path: Path, config: DataConfig) -> Source:
    with path.open("rb") as file, parsing(path, "an image"), Image.open(file) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # whose other frames are a camera's previews
            raise UserError(f"{path} has several frames. Save each as an image, and give data.path their folder.")
        is_gray = Image.getmodebands(image.mode) == 1 and image.mode != "P"
        pixels = np.asarray(image if is_gray else image.convert("RGBA")).reshape(image.height * image.width, -1)
    is_opaque = not is_gray and pixels[:, 3].min() == 255
    note = f"The rows are the pixels of {path}, in {image.height:,} lines of {image.width:,}."
    return Source(ArrayMatrix(pixels[:, :3] if is_opaque else pixels), notes=[note])
