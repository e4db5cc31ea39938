"""What CUDA forbids during a graph's capture, and the streams that copies get."""

import gc
import threading

import torch

from pdmesh.data.device import GraphPool, use_device
from pdmesh.data.staging.copier import Copier


def test_copies_get_streams_from_a_higher_priority_than_a_model_and_its_graphs(gpu):
    priorities, count, copier = [], torch.zeros(1, device=gpu.device), Copier(gpu.device)

    def work():
        priorities.append(torch.cuda.current_stream(gpu.device).priority)
        count.add_(1)

    GraphPool(gpu.device).capture(work)
    copier.submit(work).result()
    copier.close()
    assert priorities == [0, 0, -1]


def test_no_garbage_is_collected_during_a_capture(gpu):
    collecting, count = [], torch.zeros(1, device=gpu.device)
    replay = GraphPool(gpu.device).capture(lambda: (collecting.append(gc.isenabled()), count.add_(1)))
    assert (collecting, gc.isenabled()) == ([True, False], True)
    replay()
    assert count.item() == 2


def test_engines_in_one_process_capture_in_turn(gpu):
    counts, warm, capturing, overlaps = torch.zeros(2, device=gpu.device), threading.Event(), [], []

    def second_engine():
        use_device(gpu.device)
        GraphPool(gpu.device).capture(second_step)()

    def second_step():
        counts[1:].add_(1)
        overlaps.extend(capturing if warm.is_set() else ())
        warm.set()

    def first_step():
        counts[:1].add_(1)
        if torch.cuda.is_current_stream_capturing():
            capturing.append("the first")
            second.start()
            assert warm.wait(60)
            second.join(0.2)  # long enough for it to capture, if nothing held it back
            capturing.clear()

    second = threading.Thread(target=second_engine)
    GraphPool(gpu.device).capture(first_step)()
    second.join()
    assert (overlaps, counts.tolist()) == ([], [2, 2])
