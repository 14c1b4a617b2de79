"""How deep and many-band images become RGB: the values of `--window` and `--bands`."""

import dataclasses
import math
from typing import Any, Literal

from sbmtl_jax.errors import InputError

Window = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Levels:
    """Images of 8 bits a channel have no use for the window.

    Attributes:
        window: the values that become black and white. With "each", every image has its own. With
            None, a set chooses one for all its images, and a lone image has its own.
        bands: one band for grey, or those for red, green and blue, counted from 1.
    """

    window: Window | Literal["each"] | None = None
    bands: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, window: Any = None, bands: Any = None) -> "Levels":
        """Takes text, as in a flag, or numbers."""
        if window is not None and not (isinstance(window, str) and window == "each"):
            ends = _numbers(window)
            if len(ends) != 2 or not 0 < ends[1] - ends[0] < math.inf:
                raise InputError(f"--window is {window}; give LOW,HIGH with LOW lower, or each.")
            window = ends
        if bands is not None:
            chosen = _numbers(bands)
            if len(chosen) not in (1, 3) or not all(x >= 1 and x.is_integer() for x in chosen):
                raise InputError(f"--bands is {bands}; give one or three, from 1, such as 4,3,2.")
            bands = tuple(map(int, chosen))
        return cls(window, bands)


def _numbers(value: Any) -> tuple[float, ...]:
    try:
        return tuple(map(float, (str(value).split(",") if isinstance(value, str | int) else value)))
    except (TypeError, ValueError):
        return ()
