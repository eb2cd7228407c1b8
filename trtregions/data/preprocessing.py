"""Turns a picture into a model's input: resizes it, orders its channels and normalizes it."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from trtregions.graph.constants import Array

Colour = tuple[float, ...]  # one number for all channels, or one for each in the model's order


class Preprocessing(NamedTuple):
    """One recipe. The input is `(pixel - mean) / std`, on pixels from 0 to 255."""

    resize: str = "stretch"  # or crop, or letterbox
    mean: Colour = (0.0,)
    std: Colour = (255.0,)
    is_bgr: bool = False
    kept: float = 1.0  # the share of each side that is left after a crop at the centre
    border: Colour = (114.0,)  # of a letterbox
    is_centred: bool = True  # False where a letterbox has the picture at its top left
    resample: Image.Resampling = Image.Resampling.BILINEAR
    size: tuple[int, int] | None = None  # height and width, for a model that leaves them open

    def apply(self, image: Image.Image, height: int, width: int) -> Array:
        """Return a grey or RGB picture as rows, columns and channels."""
        pixels = np.atleast_3d(np.asarray(self._resized(image, height, width), np.float32))
        pixels = pixels[..., ::-1] if self.is_bgr else pixels
        canvas = np.empty((height, width, pixels.shape[2]), np.float32)
        canvas[...] = self.border
        rows, columns = pixels.shape[:2]
        top, left = ((height - rows) // 2, (width - columns) // 2) if self.is_centred else (0, 0)
        canvas[top : top + rows, left : left + columns] = pixels
        return np.asarray((canvas - self.mean) / self.std, np.float32)

    def describe(self, height: int, width: int, channels: int) -> str:
        """Say in words what `apply` does."""
        place = "centred" if self.is_centred else "at the top left"
        steps = {
            "stretch": "stretched",
            "crop": "resized by the shorter side and cropped at the centre",
            "letterbox": f"letterboxed ({place}, on {_spelled(self.border)})",
        }
        margin = f", keeping {self.kept:.1%} of each side," if self.kept < 1 else ""
        order = "grey" if channels == 1 else "BGR" if self.is_bgr else "RGB"
        return (
            f"{steps[self.resize]}{margin} to {height}x{width}, {order}, "
            f"(pixel - {_spelled(self.mean)}) / {_spelled(self.std)} on pixels from 0 to 255"
        )

    def _resized(self, image: Image.Image, height: int, width: int) -> Image.Image:
        x, y = width / image.width, height / image.height
        if self.resize == "letterbox":
            columns, rows = (max(round(side * min(x, y)), 1) for side in image.size)
            return image.resize((columns, rows), self.resample)
        x, y = (max(x, y),) * 2 if self.resize == "crop" else (x, y)
        left = max(image.width - width / x * self.kept, 0) / 2
        top = max(image.height - height / y * self.kept, 0) / 2
        box = left, top, image.width - left, image.height - top
        return image.resize((width, height), self.resample, box)


def in_pixels(*shares: float) -> Colour:
    """Convert numbers for pixels from 0 to 1 to those for pixels from 0 to 255."""
    return tuple(255 * share for share in shares)


def _spelled(colour: Colour) -> str:
    numbers = [f"{number:.6g}" for number in colour]
    return numbers[0] if len(set(numbers)) == 1 else f"[{', '.join(numbers)}]"


PRESETS = {
    "imagenet": Preprocessing(
        "crop", in_pixels(0.485, 0.456, 0.406), in_pixels(0.229, 0.224, 0.225), kept=224 / 256
    ),
    "yolo": Preprocessing("letterbox"),
    "yolox": Preprocessing("letterbox", std=(1.0,), is_bgr=True, is_centred=False),
    "raw": Preprocessing(std=(1.0,)),
}
