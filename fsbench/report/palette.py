"""Any number of distinct colours that are legible on light and dark backgrounds."""

import itertools

import numpy as np

#: Okabe and Ito's, which colour-blind readers can tell apart.
_FIRST_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00")
REFERENCE_COLOUR = "#949494"
_LIGHTNESS_RANGE = 0.48, 0.8
# From linear sRGB to Oklab (Ottosson), in which distances follow perceived differences.
_TO_CONES = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
_TO_OKLAB = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]


def generate_colours(count: int) -> list[str]:
    """Each further colour is the farthest from all earlier ones, so a longer list begins with a shorter one."""
    grid = ["#{:02x}{:02x}{:02x}".format(*rgb) for rgb in itertools.product(range(17, 239, 17), repeat=3)]
    coordinates = _convert_to_oklab(grid)
    is_legible = (coordinates[:, 0] > _LIGHTNESS_RANGE[0]) & (coordinates[:, 0] < _LIGHTNESS_RANGE[1])
    distances, colours = np.where(is_legible, np.inf, -1), [REFERENCE_COLOUR, *_FIRST_COLOURS]
    for index in range(count + 1):
        if index == len(colours):
            colours.append(grid[distances.argmax()])
        distances = np.minimum(
            distances, np.linalg.norm(coordinates - _convert_to_oklab([colours[index]]), axis=1)
        )
    return colours[1 : count + 1]


def _convert_to_oklab(colours: list[str]) -> np.ndarray:
    linear = (np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255) ** 2.2
    return np.cbrt(linear @ np.transpose(_TO_CONES)) @ np.transpose(_TO_OKLAB)
