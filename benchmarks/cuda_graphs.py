"""A whole pass recorded once and then replayed, which leaves out Python and the launches."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")
_WARM_UP_PASSES = 3


class Captured(Generic[Result]):
    """Each call replays ``run`` into the same output tensors, and returns them."""

    def __init__(self, run: Callable[[], Result]) -> None:
        self._run = run  # keeps the inputs alive: the graph holds only their addresses
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # Compilation, and the libraries' workspaces for this stream, must come before the capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):
                run()
        with torch.cuda.graph(self._graph, stream=stream):
            self._result = run()

    def __call__(self) -> Result:
        self._graph.replay()
        return self._result
