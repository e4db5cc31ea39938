"""A hand-off inside SGLang over TCP: pdmesh against its Mooncake and NIXL back ends, default and tuned.

Run it with the Python of `tests/sglang/setup`, under benchmarks/isolated. The pools hold Llama 3 8B's KV,
128 KiB a token. Prefill answers from its prefix cache, and decode has none. Each back end is timed with
prefill's step inside the wait, as by default, and then with a prefill that has finished beforehand.
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.transfer.engines import SEGMENTS, SHAPE, TOKEN_BYTES, UCX, print_table
from benchmarks.transfer.sglang_hooks import INTACT
from tests.models import tiny_model
from tests.sglang.servers import Fleet, preload, prompt, until

HOOKS = "benchmarks.transfer.sglang_hooks"
PAGE = 64  # tokens in a large page
# From a request's entry into decode's queues until it may run. No back end has a hand in this clock.
CLOCK, STAGES = "per_stage_req_latency_seconds_sum", ("decode_bootstrap", "decode_transferred")
SETTLE_SECONDS = 0.05  # for prefill to do all that it can without decode


class Contender(NamedTuple):
    backend: str
    variables: dict[str, str]
    page: int = 1


TCP = {"PDMESH_TRANSFER_TRANSPORT": "tcp"}
NIXL = {"NIXL_ON_CPU": "1", **UCX}
NIXL_TUNED = NIXL | {"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": '{"num_threads": "0"}'}
NIXL_TUNED |= dict.fromkeys(SEGMENTS, "1m")
FEW_LANES = {
    "MC_TCP_SLICE_SIZE": str(8 << 20),
    "MC_TCP_LANES_PER_PEER": "2",
    "SGLANG_DISAGGREGATION_QUEUE_SIZE": "1",
    "SGLANG_DISAGGREGATION_THREAD_POOL_SIZE": "2",
}
SLICES = {"MC_TCP_SLICE_SIZE": str(1 << 20)}
PAUSING = {"PAUSE_SECONDS": "0.001"}
CONTENDERS = {
    "pdmesh": Contender("pdmesh", TCP),
    "Mooncake, default": Contender("mooncake_tcp", {}),
    "Mooncake, few lanes": Contender("mooncake_tcp", FEW_LANES),
    "Mooncake, few lanes, SGLang patched": Contender("mooncake_tcp", FEW_LANES | PAUSING),
    "Mooncake, large pages, SGLang patched": Contender("mooncake_tcp", SLICES | PAUSING, PAGE),
    "NIXL, default": Contender("nixl", NIXL),
    "NIXL, tuned": Contender("nixl", NIXL_TUNED),
    "NIXL, tuned, SGLang patched": Contender("nixl", NIXL_TUNED | PAUSING),
    "NIXL, tuned, large pages, SGLang patched": Contender("nixl", NIXL_TUNED | PAUSING, PAGE),
}


class Pair:
    def __init__(self, fleet: Fleet, contender: Contender, model: str, tokens: int, ahead: bool) -> None:
        self.page, self._waited = contender.page, 0.0
        flags = ("--dtype", "bfloat16", "--page-size", self.page, "--skip-server-warmup")
        flags += ("--max-total-tokens", 2 * tokens + 1024, "--chunked-prefill-size", -1)
        setup = [f"{HOOKS}:replace_forward_pass"]
        if "PAUSE_SECONDS" in contender.variables:
            setup.append(f"{HOOKS}:pause_between_polls")
        options = {"backend": contender.backend, "variables": contender.variables, "setup": setup}
        optimistic = ("--optimistic-prefill-attempts", int(ahead))
        self.prefill = fleet.server(model, "prefill", *flags, *optimistic, **options)
        self.decode = fleet.server(model, "decode", *flags, **options)
        for server in (self.prefill, self.decode):
            server.wait_until_up()

    def signal(self, number: int) -> None:
        self.prefill.signal(number)
        self.decode.signal(number)

    def transfer(self, tokens: int) -> float:
        """The seconds that one request waits in decode."""
        # One token in the last page: every back end moves all of the page, and prefill has the rest cached.
        ids, room = prompt(tokens - self.page + 1), self.prefill.room()
        with ThreadPoolExecutor(1) as thread:
            # Prefill's leg goes first, so that its way through the HTTP server is not in decode's wait.
            first = thread.submit(self.prefill.generate, ids, 2, return_logprob=False, **room)
            until(lambda: self.prefill.load().busy, "prefill's leg", pause=0.01)
            time.sleep(SETTLE_SECONDS)
            status, text = self.decode.generate(ids, 2, return_logprob=False, **room)
            assert status == first.result()[0] == 200, (text, first.result())
        assert json.loads(text)["output_ids"] == [INTACT, INTACT], "decode lacks the KV that prefill wrote"
        before, self._waited = self._waited, sum(self.decode.metric(CLOCK, stage=stage) for stage in STAGES)
        assert self._waited > before, "SGLang has not timed the request"
        return self._waited - before


def measure(arguments: argparse.Namespace, model: str, ahead: bool) -> dict[str, list[float]]:
    """Each contender's median wait for each size, in ms. With `ahead`, prefill does not wait for decode."""
    samples = {name: {tokens: [] for tokens in arguments.tokens} for name in arguments.contenders}
    with tempfile.TemporaryDirectory() as logs, Fleet(Path(logs)) as fleet:
        pairs = {}
        for name in arguments.contenders:
            pair = pairs[name] = Pair(fleet, CONTENDERS[name], model, max(arguments.tokens), ahead)
            pair.transfer(max(arguments.tokens))  # it connects, and prefill fills its cache
            pair.signal(signal.SIGSTOP)  # an idle pair may spin
            print(f"{name} is up", file=sys.stderr)
        for _ in range(arguments.rounds):
            for name, pair in pairs.items():
                pair.signal(signal.SIGCONT)
                for tokens, taken in samples[name].items():
                    taken += [pair.transfer(tokens) for _ in range(1 + arguments.repeats)][1:]
                pair.signal(signal.SIGSTOP)
    return {name: [statistics.median(each) * 1e3 for each in by.values()] for name, by in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    if any(tokens < PAGE or tokens % PAGE for tokens in arguments.tokens):
        parser.error(f"--tokens must be multiples of {PAGE}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or its servers would outlive it
    preload()
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(folder, max_position_embeddings=1 << 17, **SHAPE)
        sizes = [f"{tokens * TOKEN_BYTES >> 20} MiB" for tokens in arguments.tokens]
        for ahead, title in ((False, "Wait, with prefill's step, ms"), (True, "Wait, after prefill, ms")):
            print_table(title, sizes, measure(arguments, model, ahead), "The best peer")


if __name__ == "__main__":
    main()
