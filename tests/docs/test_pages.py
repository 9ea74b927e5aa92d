"""What can be checked in the manual without running its examples."""

import json
import re
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT

import pytest
import typer

import hotrow
from hotrow.cli import app
from hotrow.hps_config.config import HpsConfig
from support.manual import (
    DOCS,
    PAGES,
    README,
    ROOT,
    blocks,
    check_output,
    commands,
    examples,
    prose,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def links(page):
    """The file and the anchor of each link into the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in found]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page).lower(), re.M)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


@each_page
def test_examples_parse(page):
    for example in examples(page):
        if example.language == "python":
            assert compile(example.code, page, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
            continue
        for arguments in commands(example.code):
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            assert command.make_context("hotrow", arguments).params


def test_no_output_is_shown_for_an_example_that_is_not_run():
    guides = [example for page in PAGES if page != README for example in examples(page)]
    assert [example.code for example in guides if example.output and not example.is_run] == []


def test_the_index_lists_every_page():
    index = (DOCS / "README.md").resolve()
    assert {target for target, _ in links(index)} | {index} == set(index.parent.glob("*.md"))


def test_the_reference_lists_every_command():
    listed = dict(re.findall(r"^\| `(\w+) ?(\S*).*?` \|", prose(DOCS / "commands.md"), re.M))
    actual = typer.main.get_command(app).commands
    assert set(listed) == set(actual)
    for name, command in actual.items():
        if hasattr(command, "commands"):
            assert set(listed[name].strip("`").split("\\|")) == set(command.commands)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`hotrow\.(\w+)", prose(DOCS / "api.md")))
    assert listed == {*hotrow.__all__, "keras", "torch"}


def test_the_sections_of_hps_json_are_valid():
    (whole,) = blocks(DOCS / "configuration.md", "json")
    for page in ("tiers.md", "updates.md"):
        for block in blocks(DOCS / page, "json"):
            text = json.dumps(json.loads(whole) | json.loads(f"{{{block}}}"))
            config = HpsConfig.parse(text, page)
            assert config.stores_of(config.models[0]) and not config.key_warnings()


@pytest.mark.parametrize("shown", ["", "wrote 3 scores", "wrote 2", "done\nwrote ...", "d.ne"])
def test_wrong_output_is_noticed(shown):
    printed = "wrote 2 scores\ntook 1 s\ndone\n"
    check_output("wrote ... scores\ndone", printed)
    with pytest.raises(AssertionError):
        check_output(shown, printed)
