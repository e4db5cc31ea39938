"""Commands and their flags; config keys, and the variables and flags that set them."""

import os
import pkgutil
from unittest import mock

import click
import msgspec
from click.testing import CliRunner

import pdmesh
from tests.releases.surface.package import project
from tests.releases.surface.wire import fields

SHORT_VARIABLES = ("SECRET", "SECOND_SECRET", "SECRET_FILE", "API_KEY")


def main():
    return pkgutil.resolve_name(project()["scripts"]["pdmesh"])


def run(*arguments, variables=None):
    """Run a command in this process, with no settings in its environment but these."""
    unset = {name: None for name in os.environ if name.startswith("PDMESH_")}
    return CliRunner().invoke(main(), list(map(str, arguments)), env=unset | (variables or {}))


def served_config(*arguments, variables=None):
    """The settings, by dotted key, that `pdmesh serve` would give its daemon. None if it refuses them."""
    given = []

    def capture(daemon, config, **options):
        given.append(_dotted(msgspec.to_builtins(config)))
        raise SystemExit

    with (
        mock.patch.object(pdmesh.Node, "__init__", capture),
        mock.patch.object(pdmesh.Router, "__init__", capture),
    ):
        run("serve", *arguments, variables=variables)
    return given[0] if given else None


def flags(request):
    return dict(_command("pdmesh", main(), None))


def config(request):
    keys = {
        path.removeprefix("key ").replace(" ", "."): traits for path, traits in fields("key", pdmesh.Config)
    }
    defaults = served_config()
    found = {}
    for key, default in defaults.items():
        found[f"key {key}"] = {name: value for name, value in keys[key].items() if name != "sent"}
        found[f"key {key}"]["default"] = default

    choices = sorted({str(choice) for traits in keys.values() for choice in traits.get("choices", ())})

    def keys_set(attempts):
        """The keys that change, in the first attempt that changes any."""
        for settings in filter(None, attempts):
            if changed := [key for key in defaults if settings[key] != defaults[key]]:
                return {"sets": changed}
        return {}

    variables = {key.replace(".", "_").upper(): key for key in defaults if "." in key}
    for name, key in (variables | {name: f"security.{name.lower()}" for name in SHORT_VARIABLES}).items():
        values = map(str, keys[key].get("choices", ["7", "0.5", "true", "false", *choices]))
        found[f"variable PDMESH_{name}"] = keys_set(
            served_config(variables={f"PDMESH_{name}": v}) for v in values
        )
    for option in main().get_command(None, "serve").params:
        values = [[]] if option.is_flag else [[value] for value in ("7", "cache.blocks=7", *choices)]
        for flag in set(option.opts) - {"--config"}:
            found[f"serve {flag}"] = keys_set(served_config(flag, *value) for value in values)
    return found


def _dotted(table, prefix=""):
    flat = {}
    for name, value in table.items():
        if isinstance(value, dict) and not prefix:
            flat |= _dotted(value, f"{name}.")
        else:
            flat[prefix + name] = list(value) if isinstance(value, tuple) else value
    return flat


def _command(path, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    yield path, {}
    arguments = 0
    for parameter in command.get_params(context):
        info = parameter.to_info_dict()
        kind = info["type"]
        traits = {
            "required": info["required"] or None,
            "repeatable": info["multiple"] or None,
            "variable": info["envvar"],
            "choices": kind.get("choices"),
            "least": kind.get("min"),
            "most": kind.get("max"),
        }
        traits = {name: value for name, value in traits.items() if value is not None}
        traits["values"] = 0 if info.get("is_flag") else info["nargs"]
        if not info["required"]:
            traits["default"] = bool(info["default"]) if info.get("is_flag") else info["default"]
        if isinstance(parameter, click.Argument):
            yield f"{path} argument-{arguments}", traits
            arguments += 1
        else:
            yield from ((f"{path} {flag}", traits) for flag in (*parameter.opts, *parameter.secondary_opts))
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name), context)
