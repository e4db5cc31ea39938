"""Recorded traffic: `read_trace` streams it, `scaled` resizes it, and `token_ids` writes its prompts."""

from pdmesh.planner.traces.entry import Entry, scaled, token_ids
from pdmesh.planner.traces.reader import read_trace

__all__ = ["Entry", "read_trace", "scaled", "token_ids"]
