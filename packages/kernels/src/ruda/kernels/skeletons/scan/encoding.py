"""Another form for the elements of a scan while they are combined."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ruda.kernels.dsl.teams import Element


@dataclass(frozen=True)
class Encoding(ABC):
    """Turns a number's members into a state, which may have more, and back. A `Value` field is a kernel argument."""

    @abstractmethod
    def encode(self, number: Element) -> Element: ...

    @abstractmethod
    def __call__(self, a: Element, b: Element) -> Element:
        """The associative operator on states."""

    @abstractmethod
    def decode(self, state: Element) -> Element: ...

    def normalized(self, state: Element) -> Element:
        """An equal state with room for more. No result joins more than 65 of these and of newly encoded ones."""
        return state
