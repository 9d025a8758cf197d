"""The manual's commands parse, its TOML is valid, its links work, and it lists every command."""

import json
import re
import shlex
from pathlib import Path

import pytest
import tomli_w
import typer

from benchlock.base.files import parse_toml
from benchlock.cli.main import app
from benchlock.manifest import fleet, matrix
from benchlock.run.read import open_manifest
from support import NOX, ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.fixture(scope="module")
def sessions():
    listed = json.loads(run("--list", "--json", program=NOX[:-1]).stdout)
    return {each["session"] for each in listed}


@every_page
def test_sessions_exist(page, sessions):
    assert set(re.findall(r"\./nox -s ([a-z0-9-]+)(?![\w-])", page.read_text())) <= sessions


@every_page
def test_commands_take_the_options_shown(page):
    commands = typer.main.get_command(app).commands
    typed = re.findall(r"(?m)^\$ (.*)", "".join(blocks(page, "console")))
    for line in "".join(blocks(page, "sh")).splitlines() + typed:
        match shlex.split(re.sub(r"[][]|\.\.\.", "", line), comments=True):
            case ["benchlock", name, *words] | ["./nox", "-s", name, "--", *words]:
                if name in ("pins", "offline-kit"):
                    continue  # These sessions run maintainers' scripts, which are not commands.
                command = commands["run" if name.startswith("bench") else name]
                known = {option for each in command.params for option in each.opts}
                assert {word for word in words if word.startswith("--")} <= known, line


@every_page
def test_toml_is_a_manifest_a_part_of_one_or_a_fleet(page):
    rest = {"schema": 1, "name": "n", "benchmarks": [{"workload": "generate"}]}
    rest |= {"models": {"m": {"path": "m.gguf"}}}
    Path("chats.jsonl").write_text('[{"role": "user", "content": "Hello"}]')
    for data in map(parse_toml, blocks(page, "toml")):
        is_fleet = "hosts" in data
        is_whole = is_fleet or "benchmarks" in data
        Path("mine.toml").write_text(tomli_w.dumps(data if is_whole else rest | data))
        if is_fleet:
            assert len(fleet.members((), Path("mine.toml"))) == len(data["hosts"])
        else:
            manifest = open_manifest("mine.toml").variant([], [])
            assert matrix.expand(manifest, matrix.MachineDefaults())


@every_page
def test_links_lead_to_a_file_and_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings}


def test_every_command_and_option_of_run_is_listed():
    text = (ROOT / "docs/commands.md").read_text() + (ROOT / "docs/fleets.md").read_text()
    commands = typer.main.get_command(app).commands
    shown = {name for name, command in commands.items() if not command.hidden}
    assert shown <= set(re.findall(r"`benchlock (\w+)", text))
    assert shown == set(re.findall(r"(?m)^  (\w+)  +\w", run("--help").stdout))
    options = {each.opts[0] for each in commands["run"].params if each.opts[0].startswith("--")}
    assert options <= set(re.findall(r"--[\w-]+", text))


def test_every_option_of_every_command_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    options = {
        option
        for command in typer.main.get_command(app).commands.values()
        for parameter in command.params
        for option in parameter.opts
        if option.startswith("--") and not (command.hidden or parameter.hidden)
    }
    assert options <= set(re.findall(r"--[\w-]+", manual))
