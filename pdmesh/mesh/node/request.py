"""The state of one request on the node that answers it."""

from dataclasses import dataclass

from pdmesh.engine.job import Job
from pdmesh.mesh.node.output import OutputStream
from pdmesh.mesh.protocol.messages import Summary
from pdmesh.request import Sampling, Token
from pdmesh.tracing import Trace


@dataclass
class RequestState:
    """What the steps of answering one request share: its job, its output, and what other nodes gave."""

    prompt: list[int]
    sampling: Sampling
    job: Job
    output: OutputStream
    trace: Trace
    # The rest is what other nodes have contributed.
    summary: Summary = Summary()  # noqa: RUF009 (it is frozen)
    first: list[Token] | None = None  # already in the output, so they stand whatever becomes of the KV
    loaded: bool = False  # the job's blocks hold the prompt's KV, and its owner confirmed that
    remote_cached_tokens: int = 0  # the tokens that the prefill node reused

    def close(self) -> None:
        """End a finished answer. Both nodes' hits are prefixes of one prompt, so the longer one counts."""
        self.output.close(self.summary, max(self.remote_cached_tokens, self.job.cached_tokens))
