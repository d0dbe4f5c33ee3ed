"""What the backend's calls return."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import aiops
from aiops.torch.distributed import errors


class Work(dist.Work):
    """Ends when its parts have, and `finish()` has put what they brought into `outputs`.

    On a GPU that happens on the stream on which the call was made. Whoever waits has their own
    stream wait for it.
    """

    def __init__(
        self,
        parts: Sequence[aiops.Pending | Work],
        outputs: list[Tensor],
        finish: Callable[[], None],
        ranks: Sequence[int],
    ) -> None:
        super().__init__()
        self._parts, self.outputs, self._ranks = parts, outputs, ranks
        self._finish: Callable[[], None] | None = finish
        gpus = {tensor.device for tensor in outputs if tensor.is_cuda}
        self._streams = [torch.cuda.current_stream(gpu) for gpu in gpus]
        self._events: list[Any] = []
        self._lock = threading.Lock()

    @property
    def ended(self) -> bool:
        return all(part.ended for part in self._parts)

    def on_end(self, callback: Callable[[], object]) -> None:
        if (part := next((each for each in self._parts if not each.ended), None)) is None:
            callback()
        else:
            part.on_end(lambda: self.on_end(callback))

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Torch passes a timeout of zero for none."""
        self._wait(time.monotonic() + timeout.total_seconds() if timeout else None)
        for stream, event in zip(self._streams, self._events, strict=True):
            torch.cuda.current_stream(stream.device).wait_event(event)
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        if not self.ended:
            return False
        return self.exception() is not None or all(event.query() for event in self._events)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> aiops.Error | None:
        try:
            if self.ended:
                self._wait(None)
        except aiops.Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def source_rank(self) -> int:
        self.wait()
        part = self._parts[0] if self._parts else None
        if not isinstance(part, aiops.Pending) or part.sender is None:
            raise errors.InvalidArgument("only the work of a send or a receive has a source rank")
        return part.sender

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # DDP takes what `set_exception()` sets for a result, but sees a callback that raises.
        ended = torch.futures.Future[None](devices=[each.device for each in self._streams])
        future = ended.then(lambda _: self.result())
        self.on_end(lambda: ended.set_result(None))
        self._wait_after_backward()
        return future

    def _wait(self, deadline: float | None) -> None:
        with errors.translated(self._ranks), contextlib.ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
            for part in self._parts:
                if isinstance(part, Work):
                    part._wait(deadline)
                else:
                    part.wait(deadline and round(max(0, deadline - time.monotonic()), 3))
            with self._lock:
                if self._finish is not None:
                    with torch.inference_mode():  # It may write to tensors of either mode.
                        self._finish()
                    self._events = [stream.record_event() for stream in self._streams]
                    self._finish = None

    def _wait_after_backward(self) -> None:
        """A future reduces an error to its text. DDP waits for its futures when the backward pass
        ends, so waiting just before it does lets `backward()` raise the error itself."""

        def wait() -> None:
            if torch._C._current_autograd_node() is None:  # Or it is a pass within another.
                self.wait()

        if torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(wait)
