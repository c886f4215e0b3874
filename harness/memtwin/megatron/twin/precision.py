"""The sizes of TE's quantized matrices, for each recipe."""

from typing import NamedTuple, Self

from memtwin.megatron.job import Settings
from memtwin.tape.autograd import rounded


def _up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Recipe(NamedTuple):
    """A quantized matrix has a copy for products along its rows, and one for products along its columns."""

    name: str
    one_copy: bool
    """Blackwell multiplies FP8 with a single scale in any layout, so one copy serves both ways."""
    caches_weights: bool = True
    """TE's layers keep their quantized weights between micro-batches. The op fuser's ops do not."""
    saves_both_copies: bool = False
    """A layer of TE's that is told not to cache its weights saves them whole, at each pass."""

    @classmethod
    def of(cls, settings: Settings, any_layout: bool) -> Self | None:
        if not (settings.fp8 or settings.fp4):
            return None
        name = "nvfp4" if settings.fp4 else settings.fp8_recipe
        return cls(name, any_layout and name in ("delayed", "tensorwise"))

    @property
    def is_per_tensor(self) -> bool:
        """Then the second copy is only a transpose, which can be made from the first."""
        return self.name not in ("blockwise", "mxfp8", "nvfp4")

    @property
    def alignment(self) -> int:
        """Grouped GEMM needs each expert's rows to be a multiple of this."""
        return {"mxfp8": 32, "nvfp4": 128}.get(self.name, 16)

    def copy(self, outer: int, inner: int, is_weight: bool = False) -> int:
        """Bytes of one copy with its scales, whose blocks run along `inner`."""
        if self.name == "blockwise":
            blocks = -(-inner // 128)
            scales = 4 * (-(-outer // 128) * _up(blocks, 4) if is_weight else blocks * _up(outer, 4))
        elif self.name == "mxfp8":
            scales = _up(outer, 128) * _up(inner // 32, 4)
        elif self.name == "nvfp4":
            return rounded(outer * inner // 2) + rounded(_up(outer, 128) * _up(-(-inner // 16), 4)) + rounded(4)
        else:
            scales = 4
        return rounded(outer * inner) + rounded(scales)

    def both(self, rows: int, columns: int, is_weight: bool = False) -> int:
        if self.is_per_tensor:
            return self.copy(rows, columns) + rounded(rows * columns) * (not self.one_copy)
        return self.copy(rows, columns, is_weight) + self.copy(columns, rows, is_weight)
