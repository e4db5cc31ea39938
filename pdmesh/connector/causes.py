"""The short form of why a link uses no better transport: the causes, without the advice.

It works on text, since a peer's reasons come as text, and an older peer's with all their advice.
"""

import re
import textwrap

CAUSE_WIDTH = 80
_TRANSPORT = re.compile(r"(?:^|; )no (\w+): ")
_CLAUSE = re.compile(r"(?=[:;.] )")
# A process id differs from peer to peer, where the cause does not.
_PLAIN = {
    r"cannot read process \d+": "cannot read the peer's memory",
    r"process \d+ here is not the peer": "the peers are in different pid namespaces",
}


def causes_of(reason: str) -> dict[str, str]:
    """By transport, from a reason like "no rdma: ...; no shm: ..."."""
    _, *parts = _TRANSPORT.split(reason)
    return {name: _cause(text) for name, text in zip(parts[::2], parts[1::2], strict=True)}


def briefly(reason: str) -> str:
    return "; ".join(f"no {name}: {cause}" for name, cause in causes_of(reason).items()) or reason


def path_name(transport: str, *, staged: bool) -> str:
    """A transport as people are shown it. On a GPU, shm and tcp are always staged, so only RDMA says."""
    return f"{transport} (staged)" if staged and transport == "rdma" else transport


def _cause(text: str) -> str:
    """The leading clauses that fit CAUSE_WIDTH. A transport's errors give the cause first."""
    for pattern, plain in _PLAIN.items():
        text = re.sub(pattern, plain, text)
    cause, *clauses = _CLAUSE.split(text)
    for clause in clauses:
        if len(cause + clause) > CAUSE_WIDTH:
            break
        cause += clause
    return textwrap.shorten(cause, CAUSE_WIDTH, placeholder=" ...")
