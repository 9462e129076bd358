"""The interface of an engine: named arrays in, named arrays out."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from whitecap.engines.graph import Graph
from whitecap.errors import WhitecapError

# A numpy array, or an engine's own handle on device memory, which only that engine can read.
Tensor = Any
Network = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class OutOfDeviceMemoryError(WhitecapError):
    """A smaller batch or size may still fit."""


class Engine(Protocol):
    name: str
    device: str
    version: str
    has_int8: bool

    def load(self, graph: Graph) -> Network:
        """A callable for `graph`. Its device memory is freed when the callable is dropped.

        Outputs marked `on_device` are handles, valid until the callable's next call.
        The others are numpy arrays that belong to the caller.
        """

    def fetch(self, tensor: Tensor) -> NDArray[Any]:
        """An output of either kind, as a numpy array."""
