"""A queue of work for a GPU, and the events that time it."""

from typing import Any

from .driver import Context, call, cu, error_for


class Stream:
    """It does not wait for the default stream, where torch works, and that does not wait for it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._spare_events: list[Any] = []
        with context:
            self.handle = call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        context.release_with(self, _destroy, self.handle, self._spare_events)

    def wait(self) -> None:
        with self.context:
            call(cu.cuStreamSynchronize, self.handle)

    def mark(self) -> "Event":
        with self.context:
            try:
                handle = self._spare_events.pop()
            except IndexError:
                handle = call(cu.cuEventCreate, 0)
            event = Event(self, handle)
            call(cu.cuEventRecord, handle, self.handle)
        return event

    def reuse_event(self, handle: Any) -> None:
        self._spare_events.append(handle)


class Event:
    """A point in a stream's work. The GPU notes the time when it gets there."""

    __slots__ = ("_stream", "handle")

    def __init__(self, stream: Stream, handle: Any) -> None:
        self._stream, self.handle = stream, handle

    def __del__(self) -> None:
        self._stream.reuse_event(self.handle)

    def has_passed(self) -> bool:
        with self._stream.context:
            (status,) = cu.cuEventQuery(self.handle)  # unlike cuEventElapsedTime, it is sure to report a fault
            if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
                raise error_for(status, "cuEventQuery")
            return not status

    def seconds_since(self, earlier: "Event") -> float | None:
        """None until the GPU has got this far."""
        if not self.has_passed():
            return None
        with self._stream.context:
            return float(call(cu.cuEventElapsedTime, earlier.handle, self.handle)) / 1000

    def wait(self) -> None:
        with self._stream.context:
            call(cu.cuEventSynchronize, self.handle)


def _destroy(stream: Any, events: list[Any]) -> None:
    """The driver finishes the stream's work first, without making the host wait."""
    while events:
        cu.cuEventDestroy(events.pop())
    cu.cuStreamDestroy(stream)
