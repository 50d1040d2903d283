import json
import re
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from conf.schema import Config
from conf.values import walk
from pipeloom.settings.overrides import Setting, load_config, load_requests
from pipeloom.settings.usage import MEGATRON_FLAGS, group_options
from support.errors import UserError
from training.job.resolve import plan_job


def load(*arguments):
    return load_config(list(arguments), "train")


def test_every_published_layout_passes_as_typed():
    file = Path(__file__).parent.parent / "model/layout/published_layouts.json"
    texts = [case["layout"] for case in json.loads(file.read_text())]
    texts = [text for text in texts if isinstance(text, str)]
    assert len(texts) > 20
    parser = OverridesParser.create()
    for text in texts:  # composing each would take ten seconds
        word = Setting("", "parallel.layout", text).for_hydra()
        assert parser.parse_override(word).value() == text
    longest = max(texts, key=len)
    assert load(f"parallel.layout={longest}").parallel.layout == longest


@pytest.mark.parametrize(
    "layout",
    [
        "E,t|(t)*1,L",
        "'Et|tL'",
        r"Et\|tL",
        "[[embedding,decoder],[decoder,loss]]",
        "[[embedding, layers.0], [layers.1, norm, lm_head]]",
        "[{stage: 1, modules: [layers.1,norm,output]}, {stage: 0, modules: [embedding,layers.0]}]",
    ],
)
def test_each_form_of_layout_on_a_command_line(layout):
    job = plan_job(load("parallel.pp=2", f"parallel.layout={layout}"))
    assert job.config.parallel.layout == "Et|tL"


@pytest.mark.parametrize(
    ("typed", "sources"),
    [
        ("my notes (é).txt", ["my notes (é).txt"]),
        ("[a.txt,b c.txt]", ["a.txt", "b c.txt"]),
        ("a.txt,b.txt", ["a.txt", "b.txt"]),
        ("[*.txt, données/*.jsonl]", ["*.txt", "données/*.jsonl"]),
        ("[{path:é,weight:2},{path: b, weight: 0.5}]", [
            {"path": "é", "weight": 2}, {"path": "b", "weight": 0.5}
        ]),
    ],
)  # fmt: skip
def test_paths_as_people_type_them(typed, sources):
    assert load(f"data.sources={typed}").data.sources == sources


@pytest.mark.parametrize("text", ["my run (é)", "a,b", "lr=3e-4", "007", "it's", "C:\\runs\\"])
def test_text_stays_text(text):
    assert load(f"run.dir={text}").run.dir == text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.step=3", "train.step is not a config key\nDid you mean train.steps"),
        ("+train.step=3", "train.step is not a config key"),
        ("pp=2", "Did you mean parallel.pp"),
        ("train.steps=many", "train.steps: .*'many'"),
        ("train.steps=1.5", "train.steps: "),
        ("train.steps=0", "train.steps is 0, but must be at least 1"),
        ("parallel.scored_share=1.5", "must be at most 1"),
        ("optim.lr=nan", "must be a finite number"),
        ("parallel.schedule=zb", "one of 1f1b, gpipe, zero_bubble, zbv, dualpipev, auto"),
        ("+experiment=llama", "no config 'experiment/llama'\n.*llama_pp4"),
        ("model=huge", "no config 'model/huge'\n.*llama3_8b"),
        ("train.steps", "not an override"),
        ("optim.lr=1,2", "several values"),
        ("hydra.run.dir=x", "Use run.dir"),
        ("+hydra={run:{dir:x}}", "hydra has no effect"),
        ("hydra.mode=MULTIRUN", "Use --multirun"),
        ("--steps=3", "unrecognized arguments: --steps\nDid you mean train.steps=VALUE"),
        ("--optim.lr 0.1", "Write optim.lr=VALUE"),
        ("--optim.rl=0.1", "optim.rl is not a config key"),
        ("--config-dri=mine", "Did you mean --config-dir"),
        ("--num-layers 8", "flag of Megatron-LM\nWrite model.num_layers=VALUE"),
        ("--lr=0.1", "Write optim.lr=VALUE"),
        ("--lr-decay-iters 9", "Write optim.decay_steps=VALUE, less the steps of warm-up"),
        ("--bf16", "Write train.precision=bf16"),
        ("--swiglu", "Leave it out"),
        ("--num-widgets 8", "arguments: --num-widgets\n--help"),
        ("model.lora_rank=8", "not a config key\n--help"),
        ("model.hiden_size=8", r"Did you mean model.hidden_size\?"),
        ("optim.warmup=8", r"Did you mean optim.warmup_steps\?"),
        ("train.train_iters=8", r"Did you mean train.steps\?"),
        ("experiment=glob(*)", "several values"),
        ("-m experiment=glob(bert*)", "matches nothing\n.*llama_pp4"),
        ("-m train.steps=glob(*)", "train.steps is no group"),
        ("-m optim.lr=interval(0,1)", "wandb agent"),
        ("-m train.steps=range(3,1)", "has no values"),
        ("run.dir=???", "a value is missing"),
        ("run.dir=a${b", r"run.dir: .*\n.*write \\\$\{"),
        ("--config-dir=nowhere", "not a folder"),
        ("run.dir=${nothing}", "run.dir: "),
    ],
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(UserError, match=words):
        load(*arguments.split())


@pytest.mark.system
def test_a_multirun_sweeps_numbers_and_layouts():
    arguments = ["-m", "optim.lr=0.1,0.2", "parallel.layout=Et|t,L,even,E(t|)*2L"]
    configs = [request.config for request in load_requests(arguments, "train")]
    assert [(config.optim.lr, config.parallel.layout) for config in configs] == [
        (lr, layout) for lr in (0.1, 0.2) for layout in ("Et|t,L", "even", "E(t|)*2L")
    ]


def test_a_glob_sweeps_our_experiments_and_the_users(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine_pp3.yaml").write_text("parallel: {pp: 3}")
    requests = load_requests(["-m", "-cd", str(tmp_path), "experiment=glob(*_pp*)"], "train")
    assert [request.config.parallel.pp for request in requests] == [4, 3, 2, 2]


def test_the_arguments_of_wandb_agent():
    values = {
        "optim.lr": 1e-05,
        "optim.betas": [0.8, 0.9],
        "optim.weight_decay": 0.0,
        "parallel.offload": True,
        "parallel.overlap_p2p": False,
        "parallel.shard": None,
        "parallel.dp": None,
        "train.steps": 32.0,
        "data.sources": [{"path": "C:\\it's é", "weight": 2}, "2024"],
        "wandb.name": "1e3",
        "model.options": {"gate": True},
    }
    others = {"experiment": "llama_pp4", "optim": "finetune", "model": {"rope": {"theta": 5.0}}}
    command = {"args": {key: {"value": value} for key, value in (others | values).items()}}
    config = load(*create_sweep_command_args(command)["args"])
    assert {key: value for key, value, _ in walk(config) if key in values} == values
    assert (config.parallel.pp, config.model.rope.theta) == (4, 5.0)
    assert config.typed >= set(values)


def test_the_manuals_table_of_megatron_flags_is_the_one_in_use():
    manual = (Path(__file__).parents[2] / "docs/megatron.md").read_text()
    table = manual.split("| Megatron-LM | Pipeloom |\n|---|---|\n")[1].split("\n\n")[0]
    listed = []
    for row in table.splitlines():
        _, left, right, _ = row.split("|")
        flags = re.findall(r"`(--[\w-]+)", left)
        settings = dict.fromkeys(MEGATRON_FLAGS[flag] for flag in flags)
        assert list(settings) == (re.findall(r"`([^`]+)`", right) or [None])
        listed += flags
    assert listed == list(MEGATRON_FLAGS)


def own_experiment(folder, text, encoding="utf-8"):
    (folder / "experiment").mkdir(parents=True)
    (folder / "experiment/mine.yaml").write_bytes(text.encode(encoding))
    return load("--config-dir", str(folder), "+experiment=mine")


MINE = "# @package _global_\ndefaults:\n  - llama_pp4\n  - _self_\ntrain:\n  steps: 7\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MINE, "utf-8"),
        (MINE.replace("\n", "\r\n"), "utf-8-sig"),
        (MINE, "utf-16"),
        (f"---\n# é\n{MINE}", "utf-8"),
        (MINE.partition("\n")[2], "utf-8"),
    ],
)
def test_a_users_own_experiment_as_editors_save_it(tmp_path, text, encoding):
    config = own_experiment(tmp_path / "my configs (é)", text, encoding)
    assert (config.train.steps, config.parallel.pp) == (7, 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MINE.replace("steps", "step"), "train.step is not a config key"),
        ("\n", "mine.yaml is empty"),
        (MINE + " seed: [", "mine.yaml"),
        (
            "hydra: {mode: MULTIRUN, sweeper: {params: {optim.lr: '0.1,0.2'}}}",
            "hydra.sweeper.params in .*mine.yaml .*\n.*add: --multirun optim.lr=0.1,0.2$",
        ),
        ("defaults:\n- override /hydra/launcher: submitit", "/hydra/launcher in"),
    ],
)
def test_mistakes_in_a_users_experiment(tmp_path, text, words):
    with pytest.raises(UserError, match=words):
        own_experiment(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hydra: {job: {chdir: false}, run: {dir: x}}", "hydra.run.dir in "),
        ("# @package hydra.job\nchdir: true", "hydra.job.chdir in"),
        ("defaults:\n- override /hydra/job_logging: none", "/hydra/job_logging in"),
    ],
)
def test_hydras_folders_and_logs_in_a_users_experiment_get_a_notice(tmp_path, capsys, text, words):
    own_experiment(tmp_path, text)
    assert capsys.readouterr().err.count(words) == 1


def test_help_lists_every_key_and_experiment(capsys):
    with pytest.raises(SystemExit, match="0"):
        load("--help")
    text = capsys.readouterr().out
    assert all(f"  {key}=" in text for key, _, _ in walk(Config()))
    assert all(name in text for name in group_options("experiment"))
