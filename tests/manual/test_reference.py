"""The manual agrees with the code: its links, flags, extras and metrics."""

import re
import shlex
import tomllib

import pytest
from typer.main import get_command

from support import manual
from support.engine import prompt
from support.metrics import scrape
from support.stores import free_port
from ucmd.ctl.main import app as ucmctl
from ucmd.daemon.config import Config
from ucmd.daemon.main import app as ucmd

COMMANDS = {"ucmd": get_command(ucmd)} | {
    f"ucmctl {name}": command for name, command in get_command(ucmctl).commands.items()
}
each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)


def flags_in(texts):
    return {flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)}


def flags_of(command):
    return flags_in(flag for each in command.params for flag in each.opts + each.secondary_opts)


def shown(page):
    """Each command line and each span of code."""
    return [line for script in manual.scripts(page) for line in script] + manual.inline_code(page)


@each_page
def test_every_link_leads_somewhere(page):
    for link in manual.links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in manual.anchors(target), link


def test_the_readme_leads_to_every_page():
    linked = {manual.ROOT / link for link in manual.links("README.md")}
    assert set(manual.PAGES) - linked == {manual.ROOT / "README.md"}


@each_page
def test_the_commands_and_flags_that_a_page_shows_exist(page):
    rules = re.findall(r"^([a-z -]+):", (manual.ROOT / "Makefile").read_text(), re.M)
    targets = " ".join(rules).split()
    for line in shown(page):
        if start := re.match(r"(ucmd(?= --)|ucmctl [a-z][a-z-]*)", line):
            flags = flags_in(shlex.split(line, comments=True))
            assert flags <= flags_of(COMMANDS[start[0]]) | {"--help"}, line
        elif start := re.match(r"make ([\w-]+)", line):
            assert start[1] in targets, line


@each_page
def test_the_tables_of_a_page_are_whole(page):
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.M):
        rows = table.splitlines()
        assert re.fullmatch(r"(\|:?-+:?)+\|", rows[1]), table
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1, table


def test_the_reference_has_every_setting_and_command():
    spans = manual.inline_code("docs/configuration.md")
    flags = flags_in(spans)
    for setting in Config.model_fields:
        name = setting.replace("_", "-")
        assert flags & {f"--{name}", f"--no-{name}"}, setting
    first_words = {span.split()[0] for span in spans}
    assert set(get_command(ucmctl).commands) <= first_words


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_the_manual(name):
    flags = flags_in(line for page in manual.PAGES for line in shown(page))
    for option in COMMANDS[name].params:
        spellings = flags_in(option.opts + option.secondary_opts)
        assert not spellings or spellings & flags, spellings


def test_the_listed_metrics_are_those_served(start_daemon, start_engine, drive):
    port = free_port()
    daemon = start_daemon("--metrics", port, "--ssd", f"{drive}:64M", "--quota", "model:50%")
    engine = start_engine(daemon.socket, model="model")
    engine.store(prompt(1, 4))
    own = [sample.name for sample in scrape(port) if not sample.name.startswith("process_")]
    served = {re.sub("_(bucket|count|sum)$", "", name) for name in own}

    table = (manual.ROOT / "docs/monitoring.md").read_text().split("| Metrics, after")[1]
    first_cells = re.findall(r"^\|([^|]*)\|", table, re.M)
    assert served == {f"ucmd_{name}" for name in re.findall(r"`(\w+)`", "".join(first_cells))}


def test_the_extras_that_it_installs_exist():
    project = tomllib.loads((manual.ROOT / "pyproject.toml").read_text())["project"]
    text = "".join(page.read_text() for page in (*manual.PAGES, manual.RELEASED))
    named = set(",".join(re.findall(r"'\.\[([a-z3,]+)]'", text)).split(","))
    assert {"cuda"} < named <= project["optional-dependencies"].keys()
