"""What a caller says about how to multiply: `strategy=` and `precision=`."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ruda.core import OptionError
from ruda.kernels._skeletons.gemm.tensor import Strategy

StrategyOption: TypeAlias = str | Strategy | None

_CONVOLUTIONS = ("autotune", "direct", "implicit_gemm", "winograd", "col2im")


class Method(NamedTuple):
    strategy: StrategyOption = None
    precision: str = "strict"

    @property
    def is_forced(self) -> bool:
        return self.strategy not in (None, "autotune")


_DEFAULT = Method()


def check_precision(operator: str, precision: object) -> None:
    """The value "tf32" allows narrower products; it does not require them."""
    if not isinstance(precision, str) or precision not in ("strict", "tf32"):
        raise OptionError(f'{operator}: precision must be "strict" or "tf32", got {precision!r}')


def method_of(operator: str, strategy: StrategyOption, precision: str, names: Sequence[str] = _CONVOLUTIONS) -> Method:
    check_precision(operator, precision)
    if strategy is None and precision == "strict":
        return _DEFAULT
    if not (isinstance(strategy, Strategy | None) or (isinstance(strategy, str) and strategy in names)):
        listed = ", ".join(f'"{name}"' for name in names)
        raise OptionError(f"{operator}: strategy must be {listed}, a Strategy or None, got {strategy!r}")
    return Method(strategy, precision)
