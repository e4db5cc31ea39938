"""The README's and the docs' examples, their links, and the files and classes that they name."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

import pdmesh.config
from pdmesh.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (tmp_path / "example.py").write_text(code)
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    printed = capsys.readouterr().out
    for promised in re.findall(r"# prints: (.*)", code):
        assert promised in printed


@pytest.mark.parametrize("code", blocks("(?:sh|bash|console)"))
def test_a_shell_example_uses_real_commands_flags_and_targets(code):
    for line in re.findall(
        r"^(?:\$ )?(?:\S+=\S+ )*(?:\S*/)?((?:pdmesh|make) .*)", code.replace("\\\n", " "), re.M
    ):
        program, *words = shlex.split(re.split(r" [<>&|]", line)[0], comments=True)
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
            continue
        command = main
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words, **main.context_settings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Docs\n")[2]
    assert sorted(ROOT / path for path in re.findall(r"\]\((docs/.*?)\)", table)) == PAGES[1:]


def test_the_python_reference_names_every_export():
    page = (ROOT / "docs/api/python.md").read_text()
    assert [name for name in (*pdmesh.__all__, *pdmesh.config.__all__) if f"`{name}`" not in page] == []


def test_pages_that_the_source_names_exist():
    sources = [ROOT / name for name in ("Makefile", "Dockerfile", "pyproject.toml")]
    sources += [*ROOT.glob("pdmesh/**/*.py"), *ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("configs/**/*.*")]
    named = {path for source in sources for path in re.findall(r"docs/[\w/-]+\.md", source.read_text())}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_files_that_the_pages_name_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    named = re.findall(r"[` ]((?:pdmesh|tests|benchmarks|configs|docs)/[\w/.@-]*[\w/])", text)
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def definitions(body):
    """The names that a module defines, with the members of its classes as `Class.member`."""
    for node in body:
        match node:
            case ast.ClassDef(name=name):
                yield name
                yield from (f"{name}.{member}" for member in definitions(node.body))
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name


def test_the_map_of_the_code_names_what_its_files_define():
    """Each class, constant and `function()` must be in a file that the same step or paragraph names."""
    found, missing = [], []
    for step in re.split(r"\n\n|\n *(?:\d+\.|-) ", (ROOT / "docs/develop/code-map.md").read_text()):
        modules = [ast.parse((ROOT / path).read_text()) for path in re.findall(r"`(pdmesh/\S+\.py)`", step)]
        defined = {name for module in modules for name in definitions(module.body)}
        for name in re.findall(r"`([A-Z][\w.]*(?=`)|\w+(?=\(\)`))", step):
            (found if name in defined else missing).append(name)
    assert found
    assert missing == []
