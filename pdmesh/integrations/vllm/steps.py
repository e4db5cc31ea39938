"""Events in a vLLM worker's stream, by which a transfer waits for no step that is still being computed."""

from collections import deque
from dataclasses import dataclass

import torch

from pdmesh.data.device import DeviceEvent, has_passed, record_event


@dataclass
class _QueuedStep:
    forward: DeviceEvent | None  # behind the forward pass, and so before the step's output
    end: DeviceEvent | None  # behind its last kernel


class StepEvents:
    """The steps that a worker has queued on its device. Call it on the model's thread.

    vLLM schedules ahead of the device. It offers a block, or frees it for a load, once it has the output of
    the last step that used it. But that step's drafter runs after the output is sent, and writes KV too.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps = deque([_QueuedStep(None, record_event(device))])

    def forward_queued(self) -> None:
        self._steps.append(_QueuedStep(record_event(self._device), None))

    def step_queued(self) -> DeviceEvent | None:
        """Returns the step's end. One with no forward pass has no output to wait for, and joins the last."""
        end = self._steps[-1].end = record_event(self._device)
        return end

    def last_reported(self) -> DeviceEvent | None:
        """Between steps: the end of the last one whose output the scheduler may have had."""
        while len(self._steps) > 1 and has_passed(self._steps[1].forward, self._device):
            self._steps.popleft()
        return self._steps[0].end
