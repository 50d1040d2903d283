"""The docs' commands, keys, outputs, paths and links are those of the product."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from conf.limits import flatten, walk
from conf.schema import Config
from pipeloom.cli import COMMANDS, run
from pipeloom.settings.overrides import load_requests
from pipeloom.settings.usage import group_options
from tests.processes import ROOT
from tests.training.runs import train
from training.job.resolve import plan_job

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
KEYS = {key for key, _, _ in walk(Config())}
GROUPS = "|".join({key.split(".")[0] for key in KEYS})
FILE_TYPES = ("py", "log", "sbatch", "yaml", "json", "md")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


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


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """An empty folder with the experiment that the docs have the user write."""
    (own,) = blocks(ROOT / "docs/configuration.md", "yaml")
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/wide.yaml").write_text(own)
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@each_page
def test_commands_have_real_flags_and_settings_that_can_be_planned(page, users_folder, capsys):
    for name, *arguments in pipeloom_commands(page):
        with pytest.raises(SystemExit):
            run([name, "--help"])
        flags = {word for word in arguments if word.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        if name == "plan":
            assert run([name, *arguments]) == 0
        elif name in ("train", "verify", "eval") and "--cfg" not in flags:
            for config, _ in load_requests(arguments, name):
                if not (config.model.init_from or config.data.tokenizer):  # those download
                    plan_job(config)
    for picture in users_folder.glob("docs/*.svg"):
        assert picture.read_text() == (ROOT / "docs" / picture.name).read_text()


@each_page
def test_shown_outputs_are_what_the_commands_print(page, cli):
    for block in blocks(page, "text"):
        command, _, shown = block.partition("\n")
        if command.startswith("$ pipeloom "):
            assert cli(*shlex.split(command)[2:], status=None).output == shown


@each_page
def test_keys_and_their_values_exist(page):
    named = re.findall(rf"(?<![\w/.])(?:{GROUPS})\.[a-z_0-9.]*[a-z0-9]", page.read_text())
    assert {key for key in named if key.rpartition(".")[2] not in FILE_TYPES} <= KEYS
    for block in blocks(page, "yaml"):
        assert set(flatten(yaml.safe_load(block))) <= KEYS
    for span in code_spans(page):
        if re.fullmatch(rf"(\+experiment|({GROUPS})(\.[\w.]+)?)=[^ A-Z]+", span):
            load_requests([span], "train")


@each_page
def test_commands_targets_and_files_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for span in [*code_spans(page), *map(" ".join, shell_lines(page))]:
        assert set(re.findall(r"^make ([\w-]+)", span)) <= set(targets)
        assert set(re.findall(r"^pipeloom ([a-z]+)", span)) <= set(COMMANDS)
        paths = re.findall(r"(?<![\w/.])\w+/[\w/.-]*\.(?:py|sbatch)|docker/[\w.]+", span)
        paths += [f"benchmarks/{name}.py" for name in re.findall(r"benchmarks\.(\w+)", span)]
        assert all((ROOT / path).exists() for path in paths), span


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, (path, anchor)


def test_every_page_command_and_experiment_is_introduced():
    readme, manual = (ROOT / "README.md").read_text(), (ROOT / "docs/configuration.md").read_text()
    assert all(f"docs/{page.name}" in readme for page in PAGES[1:])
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
    assert {key.replace("0", "N") for key in line} == first_column("Metric") - {"skipped"}
    files = {path.name.replace("1", "N") for path in tmp_path.glob("run/[!.]*")}
    assert files == first_column("Entry") - {"wandb"}
