"""What a caller says about how to multiply: `strategy=` and `precision=`."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ruda.core import OptionError
from ruda.core.dtypes import DType, float32
from ruda.kernels.skeletons.gemm.strategy import ConvAlgorithm as ConvAlgorithm
from ruda.kernels.skeletons.gemm.strategy import Strategy as Strategy
from ruda.kernels.skeletons.gemm.strategy import TileKind as TileKind

StrategyOption: TypeAlias = str | Strategy | None

_CONVOLUTIONS = ("autotune", "direct", "implicit_gemm", "winograd", "col2im")
TF32_TOLERANCE = 2e-3


class Method(NamedTuple):
    strategy: StrategyOption = None
    precision: str = "strict"

    @property
    def is_forced(self) -> bool:
        return self.strategy not in (None, "autotune")

    @property
    def tune(self) -> bool | None:
        """For `select`: "autotune" tunes, whatever `RUDA_AUTOTUNE` says."""
        return self.strategy == "autotune" or None

    def tolerance(self, dtype: DType) -> float | None:
        """How far candidates with a result of this type may differ, if that is not the type's own bound."""
        return TF32_TOLERANCE if self.precision == "tf32" and dtype == float32 else None


def check_precision(operator: str, precision: object) -> None:
    """The value "tf32" allows narrower products; it does not require them."""
    if not isinstance(precision, str) or precision not in ("strict", "tf32"):
        raise OptionError(f'{operator}: precision must be "strict" or "tf32", got {precision!r}')


def method_of(operator: str, strategy: StrategyOption, precision: str, names: Sequence[str] = _CONVOLUTIONS) -> Method:
    check_precision(operator, precision)
    if not (isinstance(strategy, Strategy | None) or (isinstance(strategy, str) and strategy in names)):
        listed = ", ".join(f'"{name}"' for name in names)
        raise OptionError(f"{operator}: strategy must be {listed}, a Strategy or None, got {strategy!r}")
    return Method(strategy, precision)
