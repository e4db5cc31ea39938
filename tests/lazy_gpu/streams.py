"""The lazy GPU's streams, events and graphs, and each thread's choice among them."""

import collections
import contextlib
import threading

import torch
from torch.utils._python_dispatch import _disable_current_modes

DEVICE = torch.device("cuda", 1)


@contextlib.contextmanager
def on_the_host():
    """Inside it, torch sees the device's tensors as the host memory that they are."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class ThreadState(threading.local):
    index = 0
    stream = None
    captured = None  # the kernels of the graph that it is capturing
    in_gpu_call = False  # so what torch makes for itself belongs on the GPU


class Driver:
    """The state of one lazy GPU."""

    def __init__(self):
        self.thread = ThreadState()
        self.faults = []  # raised too, but the caller may swallow that
        self.streams = []
        self.default_stream = LazyStream(self)
        self.pinned = {}  # the lengths of registered host memory, by address

    def fail(self, message):
        self.faults.append(f"{message}, on thread {threading.current_thread().name}")
        raise RuntimeError(message)

    def check_thread(self, call):
        if self.thread.index != DEVICE.index:
            self.fail(f"{call} would open a context on GPU {self.thread.index}")

    def index_of(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.thread.index if index is None else index

    def check_device(self, device):
        if self.index_of(device) != DEVICE.index:
            self.fail(f"GPU {self.index_of(device)} is someone else's")

    def current_stream(self, device=DEVICE):
        self.check_device(device)
        return self.thread.stream or self.default_stream

    def set_device(self, device):
        self.thread.index = self.index_of(device)

    def set_stream(self, stream):
        self.thread.index, self.thread.stream = DEVICE.index, stream

    @contextlib.contextmanager
    def device_index(self, index):
        former = self.thread.index
        self.set_device(index)
        try:
            yield
        finally:
            self.thread.index = former

    @contextlib.contextmanager
    def stream(self, stream):
        self.check_thread("leaving torch.cuda.stream")
        former, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = former

    def launch(self, kernel, name="a kernel"):
        self.check_thread(name)
        if self.thread.captured is None:
            self.current_stream().put(kernel)
        else:
            self.thread.captured.append(kernel)

    def synchronize(self, device=None):
        """The newest stream goes first, which is the worst order for one that should have waited."""
        for stream in reversed(self.streams):
            stream.synchronize()

    @contextlib.contextmanager
    def capture(self, graph, pool=None, stream=None, capture_error_mode=None):
        self.synchronize()
        self.thread.captured = graph.kernels
        try:
            yield
        finally:
            self.thread.captured = None


class LazyStream:
    """A queue of kernels, which run on the thread that waits for them."""

    device = DEVICE

    def __init__(self, driver, device=DEVICE, priority=0):
        driver.check_device(device)
        self.priority = priority
        self.queued = self.ended = self.waits = 0
        self._driver = driver
        self._kernels = collections.deque()
        self._queueing, self._running = threading.Lock(), threading.RLock()
        driver.streams.append(self)

    def put(self, kernel):
        with self._queueing:
            self._kernels.append(kernel)
            self.queued += 1

    def run(self, count):
        """Run the first `count` kernels that were ever queued. One that raises is a fault of the device."""
        self._driver.check_thread("a wait")
        if self._driver.thread.captured is not None:
            self._driver.fail("a capture cannot wait for the device")
        self.waits += 1
        while self.ended < count:
            with self._running, on_the_host(), torch.inference_mode():
                if self.ended < count:
                    try:
                        self._kernels.popleft()()
                    finally:
                        self.ended += 1

    def synchronize(self):
        self.run(self.queued)

    def query(self):
        return self.ended == self.queued

    def wait_event(self, event):
        stream, count = event.point
        self.put(lambda: stream.run(count))


class LazyEvent:
    """A point in a stream. Asking whether it has passed moves nothing on."""

    def __init__(self, driver, enable_timing=False, blocking=False):
        self.point = driver.default_stream, 0
        self.blocking = blocking
        self._driver = driver

    def record(self, stream=None):
        self._driver.check_thread("Event.record")
        stream = stream or self._driver.current_stream()
        self.point = stream, stream.queued

    def query(self):
        self._driver.check_thread("Event.query")
        stream, count = self.point
        return stream.ended >= count

    def synchronize(self):
        stream, count = self.point
        stream.run(count)


class LazyGraph:
    def __init__(self, driver):
        self.kernels = []
        self._driver = driver

    def replay(self):
        for kernel in self.kernels:
            self._driver.launch(kernel, "a graph")
