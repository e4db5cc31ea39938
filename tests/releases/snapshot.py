"""A snapshot of one area of the public surface, and the rules by which a later one may differ from it.

A snapshot maps a path, such as "Connector offer readers", to that thing's traits. A path without its last
word is its parent's. Things and traits may be added. A recorded trait must stay as it is, except that:

- a list, such as `choices`, may grow;
- the bounds `least` and `most` may widen;
- `required` may go, and nothing under a recorded parent may gain it;
- a field on the wire, which has `sent`, must be understood in both directions.
"""

import json


def save(snapshot, file):
    lines = (f"{json.dumps(path)}: {json.dumps(snapshot[path], sort_keys=True)}" for path in sorted(snapshot))
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(file):
    return json.loads(file.read_text())


def breaks(released, today):
    """A sentence for each way in which `today` breaks a program that was written against `released`."""
    today = json.loads(json.dumps(today))
    found = []
    for path, old in released.items():
        if path in today:
            found += [f"{path}: {change}" for change in _changes(old, today[path])]
        elif _parent(path) in today or _parent(path) not in released:
            found.append(f"{path}: gone")
    for path, new in today.items():
        if new.get("required") and path not in released and _parent(path) in released:
            found.append(f"{path}: new, and required")
    return found


def _parent(path):
    return path.rpartition(" ")[0]


def _changes(old, new):
    exempt = {"required"}
    if "sent" in old:
        exempt |= {"sent", "default"}
        for sender, receiver in ((old, new), (new, old)):
            if sender.get("sent") == "unless default" and receiver.get("default", ...) != sender["default"]:
                yield f"one end leaves out {sender['default']!r}, which is not the other's default"
    elif new.get("required") and not old.get("required"):
        yield "now required"
    for trait in sorted(old.keys() - exempt):
        if not _holds(trait, old[trait], new.get(trait, ...)):
            yield f"{trait} was {old[trait]!r}, and is {repr(new[trait]) if trait in new else 'gone'}"


def _holds(trait, old, new):
    if trait == "least":
        return new is ... or new <= old
    if trait == "most":
        return new is ... or new >= old
    if isinstance(old, list) and isinstance(new, list) and trait != "default":
        return all(each in new for each in old)
    return old == new
