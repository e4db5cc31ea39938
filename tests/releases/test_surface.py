"""A program that was written against a release keeps working."""

import pytest

from tests.releases import HERE, RELEASES, snapshot
from tests.releases.surface import AREAS


@pytest.mark.parametrize("area", AREAS)
def test_todays_surface_holds_every_releases(area, request):
    today, breaks = AREAS[area](request), []
    for release in RELEASES:
        released = snapshot.load(HERE / release / "surface" / f"{area}.json")
        assert released
        breaks += [f"{release}: {each}" for each in snapshot.breaks(released, today)]
    assert not breaks, "\n".join(breaks)


OMITTED = {"sent": "unless default", "default": 0}


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ({}, None, True),
        (None, {"default": 1}, False),
        (None, {"required": True}, True),
        ({"default": 1}, {"default": 2}, True),
        ({"default": []}, {"default": ["a"]}, True),
        ({}, {"required": True}, True),
        ({"required": True}, {"default": 1}, False),
        ({"position": 0}, {"position": 1}, True),
        ({"position": 0, "keyword": True}, {"keyword": True}, True),
        ({"keyword": True}, {"position": 2, "keyword": True}, False),
        ({"choices": ["a"]}, {"choices": ["b", "a"]}, False),
        ({"choices": ["a", "b"]}, {"choices": ["a"]}, True),
        ({"least": 1, "most": 8}, {"least": 0}, False),
        ({"least": 1}, {"least": 2}, True),
        ({"most": 8}, {"most": 7}, True),
        (OMITTED, {"sent": "always", "default": 0}, False),
        (OMITTED, {"sent": "always", "default": 1}, True),
        (OMITTED, {"sent": "always", "required": True}, True),
        ({"sent": "always", "required": True}, OMITTED, True),
        ({"sent": "always", "default": 0}, {"sent": "always", "required": True}, False),
    ],
)
def test_only_what_an_old_program_would_notice_is_a_break(old, new, broken):
    released, today = ({"call": {}} | ({} if each is None else {"call x": each}) for each in (old, new))
    assert bool(snapshot.breaks(released, today)) == broken
