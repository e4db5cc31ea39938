"""What must hold once all has healed: every node splits again, and nothing is left held or down."""

import asyncio
import time
import uuid

SETTLE_SECONDS = 30
# A link that kept failing is not probed for 60 s, and one that was slow is measured again after 30 s.
RESUME_SECONDS = 90
WAVE = 6  # requests to each router: enough to reach every node, and too few to be refused
PROMPT = "a long prompt, " * 60


async def _within(seconds, problems):
    deadline = time.monotonic() + seconds
    while (left := await problems()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    return left


async def unrecovered(http, routers, nodes):
    """What keeps the healed mesh from being whole, splitting and idle, once it has had its time."""
    return (
        await _within(SETTLE_SECONDS, lambda: _not_idle(routers, nodes))
        or await _within(RESUME_SECONDS, lambda: _not_splitting(http, routers))
        or await _within(SETTLE_SECONDS, lambda: _not_idle(routers, nodes))
    )


async def _not_idle(routers, nodes):
    left = []
    for router in routers:
        listed = await router.nodes()
        for node in nodes:
            status = listed.get(node.name, {})
            is_ready = status.get("state") == "ready"
            if (
                not is_ready
                or status["blocks"]["held"]
                or any(map(status.get, ("leases", "running", "waiting")))
            ):
                left.append(f"{router.name} sees {node.name} as {status}")
    return left


async def _not_splitting(http, routers):
    """Through each router, a wave of new prompts must be split, with no detour, and use every node."""
    left = []
    for router in routers:
        before = await router.nodes()
        handoffs = await asyncio.gather(*(_handoff(http, router) for _ in range(WAVE)))
        left += [f"through {router.name}: {each}" for each in handoffs if each != ("split", None)]
        for name, status in (await router.nodes()).items():
            if _handoffs(status) == _handoffs(before.get(name, {})):
                left.append(f"{router.name} splits no request on {name}")
            for peer, link in status.get("links", {}).items():
                if link["state"] != "up":
                    left.append(f"the link from {name} to {peer} is still {link}")
    return left


def _handoffs(status):
    if status.get("role") == "decode":
        return status.get("requests", {}).get("split", 0)
    return status.get("leases_ended", {}).get("released", 0)


async def _handoff(http, router):
    body = {"prompt": PROMPT, "max_tokens": 4, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    async with http.post(f"{router.url}/v1/completions", json=body) as response:
        reply = await response.json()
    return (reply["handoff"]["outcome"], reply["handoff"]["reason"]) if response.ok else reply
