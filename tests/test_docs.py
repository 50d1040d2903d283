"""The docs' commands, keys, outputs, paths and links are those of the product."""

import re
import shlex
from functools import partial
from itertools import groupby, zip_longest
from pathlib import Path

import pytest
import yaml

from conf.schema import Config
from conf.values import flatten, walk
from model.families import FAMILIES
from pipeloom.cli import COMMANDS, run
from pipeloom.settings.overrides import load_requests
from pipeloom.settings.usage import MEGATRON_FLAGS, group_options
from tests.data.helpers import save_tokenizer, train_tokenizer
from tests.processes import ROOT
from tests.training.runs import train
from tools import key_reference
from training.job.resolve import plan_job

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
KEYS = {key for key, _, _ in walk(Config())}
GROUPS = "|".join({key.split(".")[0] for key in KEYS})
FILE_TYPES = ("py", "log", "sbatch", "yaml", "json", "md", "safetensors")
PROMPT = "$ pipeloom "


def blocks(page, language):
    """`language` is a regular expression for the word after the opening fence."""
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for word, block in fenced if re.fullmatch(language, word)]


def outputs(page):
    """Every block that is not something to type."""
    return blocks(page, r"(?!(sh|yaml|python)$)\w*")


def shown_output(start):
    """The one output in the docs that starts so. A test that calls this must check it."""
    (block,) = [block for page in PAGES for block in outputs(page) if block.startswith(start)]
    return block


def for_each(name, find, is_slow=lambda _: False):
    """One case for each thing that `find` finds in a page, and so none that checks nothing."""
    cases = [
        pytest.param(found, id=f"{page.name}-{number}", marks=[pytest.mark.system] * is_slow(found))
        for page in PAGES
        for number, found in enumerate(find(page), 1)
    ]
    assert cases, f"the docs have no {name}"
    return pytest.mark.parametrize(name, cases)


def for_each_page_with(name, find):
    """One case for each page in which `find` finds anything."""
    cases = [pytest.param(found, id=page.name) for page in PAGES if (found := find(page))]
    assert cases, f"the docs have no {name}"
    return pytest.mark.parametrize(name, cases)


def code_spans(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return re.findall(r"`([^`]+)`", prose)


def shell_lines(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def pipeloom_commands(page):
    """Each as the words after `pipeloom`, however the line starts it."""
    for words in shell_lines(page):
        if words[0] == "pipeloom":
            yield words[1:]
        elif starts := [n for n, word in enumerate(words) if word.startswith("+experiment=")]:
            yield ["train", *words[starts[0] :]]
        elif words[:2] == ["python", "train.py"]:
            yield ["train", *words[2:]]


def in_code(pattern, page):
    code = [*code_spans(page), *map(" ".join, shell_lines(page))]
    return {found for text in code for found in re.findall(pattern, text)}


def named_keys(page):
    named = re.findall(rf"(?<![\w/.])(?:{GROUPS})\.[a-z_0-9.]*[a-z0-9]", page.read_text())
    return {key for key in named if key.rpartition(".")[2] not in FILE_TYPES}


def named_settings(page):
    setting = rf"(\+experiment|({GROUPS})(\.[\w.]+)?)=[^ A-Z]+"
    return {span for span in code_spans(page) if re.fullmatch(setting, span)}


def named_files(page):
    paths = in_code(r"(?<![\w/.])\w+/[\w/.-]*\.(?:py|sbatch)|docker/[\w.]+", page)
    return paths | {f"benchmarks/{name}.py" for name in in_code(r"benchmarks\.(\w+)", page)}


def local_links(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [(page.parent / path if path else page, anchor) for path, anchor in links]


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """A folder with the examples, and the experiment that the docs have the user write."""
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (own,) = blocks(ROOT / "docs/pretraining.md", "yaml")
    (tmp_path / "mine/experiment/pretrain.yaml").write_text(own)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def searches_a_large_model(command):
    is_large = any(word.startswith("model=llama3") for word in command)
    return ("parallel=auto" in command and is_large) or "+experiment=deepseek_v3" in command


@for_each("command", pipeloom_commands, searches_a_large_model)
def test_a_command_has_real_flags_and_settings_that_can_be_planned(command, users_folder, capsys):
    name, *arguments = command
    with pytest.raises(SystemExit, match="0"):
        run([name, "--help"])
    flags = {word for word in arguments if word.startswith("--")}
    assert flags - {"--help"} <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    if name == "plan" and "model.init_from" not in " ".join(arguments):
        assert run(command) == 0
    elif name == "eval" and "=" not in arguments[0]:
        assert load_requests(arguments[1:], name)  # the first is a run's folder
    elif name in ("train", "plan", "verify", "eval") and not flags & {
        "--cfg",
        "--config-path",
        "--help",
    }:
        for config, _ in load_requests(arguments, name):
            if not (config.model.init_from or config.data.tokenizer or config.checkpoint.load):
                plan_job(config)  # the others download, or need an earlier run


@pytest.mark.system
@pytest.mark.parametrize("picture", [path.name for path in ROOT.glob("docs/*.svg")])
def test_a_picture_is_what_its_command_draws(picture, users_folder):
    commands = [command for page in PAGES for command in pipeloom_commands(page)]
    (command,) = [command for command in commands if picture in command]
    assert run(command) == 0
    assert (users_folder / picture).read_text() == (ROOT / "docs" / picture).read_text()


@for_each("block", lambda page: [block for block in outputs(page) if block.startswith(PROMPT)])
def test_shown_outputs_are_what_the_commands_print(block, cli):
    command, _, shown = block.removeprefix(PROMPT).partition("\n")
    assert cli(*shlex.split(command), status=None).output == shown


def test_every_output_without_a_command_is_claimed_by_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    starts = (PROMPT, *re.findall(r'shown_output\("([^"]+)"\)', tests))
    unclaimed = [block for page in PAGES for block in outputs(page) if not block.startswith(starts)]
    assert not unclaimed, f"Start it with `{PROMPT}...`, or check it in a test with shown_output."


def test_the_shown_checkpoint_has_the_files_of_a_real_one(cli, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", train_tokenizer("gpt2"))
    cli(*train("pp", "train.steps=1", f"data.tokenizer={tokenizer}"))
    folder = tmp_path / "run/checkpoints/step_00000001"
    shown = re.findall(r"\w+(?:\.\w+|(?=/))", shown_output("step_00000100/"))
    assert sorted(shown[1:]) == sorted(path.name for path in folder.rglob("*"))


@for_each_page_with("keys", named_keys)
def test_keys_exist(keys):
    options = {f"model.options.{name}" for family in FAMILIES for name in family.options}
    assert keys <= KEYS | options


def test_the_key_reference_is_current():
    page = key_reference.PAGE.read_text("utf-8")
    assert page == key_reference.render(), "Run `python -m tools.key_reference`."


def test_flags_without_an_equivalent_have_none():
    table = (ROOT / "docs/megatron.md").read_text().split("## Flags without an equivalent")[1]
    flags = set(re.findall(r"`(--[\w-]+)", table))
    assert flags and not flags & set(MEGATRON_FLAGS)


def test_the_table_of_families_is_complete():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    (field,) = [field for key, _, field in walk(Config()) if key == "model.family"]
    assert set(field.metadata["choices"]) <= set(listed)


@for_each("block", partial(blocks, language="yaml"))
def test_a_yaml_example_has_real_keys(block):
    keys = set(flatten(yaml.safe_load(block))) - {"defaults"}
    assert keys and keys <= KEYS


@for_each_page_with("settings", named_settings)
def test_settings_are_accepted(settings):
    """Composing is slow, so settings of different keys share a command."""
    by_key = groupby(sorted(settings), lambda setting: setting.partition("=")[0])
    for together in zip_longest(*(list(values) for _, values in by_key)):
        assert load_requests(list(filter(None, together)), "train")


@for_each_page_with("targets", partial(in_code, r"^make ([\w-]+)"))
def test_make_targets_exist(targets):
    assert targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@for_each_page_with("names", partial(in_code, r"^pipeloom ([a-z]+)"))
def test_commands_exist(names):
    assert names <= set(COMMANDS)


@for_each_page_with("paths", named_files)
def test_files_exist(paths):
    assert [path for path in paths if not (ROOT / path).exists()] == []


@for_each_page_with("links", local_links)
def test_links_lead_somewhere(links):
    for target, anchor in links:
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, (target, anchor)


def test_every_page_command_and_experiment_is_introduced():
    readme, manual = (ROOT / "README.md").read_text(), (ROOT / "docs/configuration.md").read_text()
    assert all(str(page.relative_to(ROOT)) in readme for page in PAGES[1:])
    assert all(f"`pipeloom {name}`" in manual for name in COMMANDS)
    assert all(f"`+experiment={name}`" in manual for name in group_options("experiment"))


def test_the_listed_metrics_and_files_are_those_of_a_run(cli, tmp_path):
    everything = ["train.eval_every=1", "train.trace_step=1", "parallel.device_tflops=1"]
    cli(*train("one", "train.steps=1", *everything, "data.validation_fraction=0.001"))

    def first_column(title):
        table = (ROOT / "docs/configuration.md").read_text().split(f"| {title} |")[1]
        cells = re.findall(r"^\| ([^|]*)\|", table.split("\n\n")[0], re.MULTILINE)
        return {Path(name).as_posix() for name in re.findall(r"`([^`]+)`", " ".join(cells))}

    (line,) = map(yaml.safe_load, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    names = {key.replace("0", "N").replace("/reference", "/SOURCE") for key in line}
    assert names == first_column("Metric") - {"skipped", "moe/balance_loss", "moe/max_load"}
    files = {path.name.replace("1", "N") for path in tmp_path.glob("run/[!.]*")}
    assert files == first_column("Entry") - {"wandb"}


def test_the_version_is_the_changelogs_newest(cli):
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1]
    assert cli("--version").stdout.split()[-1] == newest
