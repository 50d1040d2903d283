"""`pipeloom compare` on folders that are written here, and the display of a step."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from conf.schema import Config
from conf.values import with_keys
from pipeloom.cli import run
from pipeloom.printing.display import Display
from support.errors import UserError
from support.log import held_back
from tests.test_docs import shown_output
from training.saved_config import write_config


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, settings, lines):
    folder = Path(name)
    folder.mkdir(parents=True)
    write_config(folder, with_keys(Config(), {"run.dir": name, **settings}))
    if lines:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def step(number, loss, **more):
    usual = {"lr": 0.001, "tokens": 2048 * number, "tokens_per_s": 41000.0}
    return {"step": number, "loss": loss, **usual, **more}


def compared(capsys, *words):
    assert run(["compare", *words]) == 0
    return capsys.readouterr().out


def rows(text):
    return {cells[0]: cells[1:] for cells in map(re.compile("  +").split, text.splitlines())}


def drawn(tag):
    return list(ElementTree.parse("plot.svg").iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def test_the_shown_table(capsys):
    slow = [step(50, 3.0, val_loss=3.1), step(100, 2.6104, val_loss=2.6532)]
    write_run("sweep/0", {"optim.lr": 0.001, "optim.min_lr": 0.001 / 10}, slow)
    fast = [step(50, 2.6, val_loss=2.7018), step(80, 2.4127)]
    write_run("sweep/1", {"optim.lr": 0.003, "optim.min_lr": 0.003 / 10}, fast)
    for saved in ("0/checkpoints/step_00000100", "1/checkpoints/step_00000050"):
        Path("sweep", saved).mkdir(parents=True)
    assert compared(capsys, "sweep", "sweep/1") == shown_output("run            sweep/0")


def test_runs_that_diverged_are_under_way_or_have_not_begun(capsys):
    sources = {"val_loss/a.txt": 1.5, "val_loss/b.txt": 2.5}
    write_run("a", {}, [step(1, 3.0, val_loss=2.0, **sources), step(2, None, val_loss=None)])
    write_run("b", {}, [step(1, 4.0)])
    with Path("b/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    write_run("c", {}, [])
    table = rows(compared(capsys, "a", "b", "c", "--plot", "plot.svg"))
    assert table["step"] == ["2/100", "1/100", "0/100"] and "No setting differs." in table
    assert table["loss"] == ["not finite", "4.0000", "-"]
    assert table["best val_loss"][0] == "2.0000 (not saved)"
    assert table["val_loss/b.txt"] == ["2.5000 (step 1)", "-", "-"]
    assert "× not finite" in [text.text for text in drawn("text")]


def test_the_best_step_is_named_only_if_it_has_a_checkpoint(capsys):
    losses = {10: 1.0, 20: 1.5, 30: 2.0}
    lines = [step(1, 3.0, initial_val_loss=2.5), *(step(n, 1, val_loss=losses[n]) for n in losses)]
    write_run("a", {}, lines)
    for number in (20, 30):
        Path(f"a/checkpoints/step_{number:08d}").mkdir(parents=True)
    table = rows(compared(capsys, "a"))
    assert table["initial val_loss"] == ["2.5000"]
    assert table["best val_loss"] == ["1.0000 (not saved)"]
    assert table["best saved"] == ["1.5000 (step 20)"]


def test_many_jobs_get_a_row_each_in_their_order(capsys):
    for number in range(12):
        write_run(f"a sweep/{number}", {"train.seed": 7 * number}, [step(1, 3.0)])
    table = rows(compared(capsys, "a sweep"))
    assert [cells[0] for cells in table.values()] == ["train.seed", *map(str, range(0, 84, 7))]


def test_a_long_run_keeps_its_spike_and_a_branch_starts_late(capsys):
    write_run("long", {}, [step(n, 3.0 if n == 5003 else 2.0) for n in range(1, 10001)])
    name = "<b> & \x1b[31m"
    write_run(name, {"wandb.name": "</text>\x00"}, [step(n, 2.5) for n in (7500, 10000)])
    assert "\x1b" not in compared(capsys, "long", "--plot", "plot.svg", name)
    long, branch = (
        [tuple(map(float, point.split(","))) for point in line.get("points").split()]
        for line in drawn("polyline")[:2]
    )
    (left, flat), (right, _), (x, spike) = long[0], long[-1], min(long, key=lambda p: p[1])
    assert len(long) < 2000 and branch[0][1] == pytest.approx((flat + spike) / 2, abs=0.1)
    assert [(at - left) / (right - left) for at in (x, branch[0][0])] == pytest.approx(
        [0.5, 0.75], abs=0.002
    )
    assert r"<b> & \x1b[31m" in [text.text for text in drawn("text")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: RUN"),
        (["typo"], "Give a run's folder"),
        (["a", "--plot", "a.png"], "End its name with .svg"),
        (["a", "--plot", "a/config.yaml/a.svg"], "cannot write"),
    ],
)
def test_mistakes(words, message):
    write_run("a", {}, [])
    with pytest.raises(UserError, match=message):
        run(["compare", *words])


def test_a_step_shows_the_rate_the_norm_the_trend_and_each_source(tmp_path):
    display, same = Display(True, tmp_path / "train.log", 5), {"step_time_s": 1.0, "grad_norm": 0.5}
    validated = {"val_loss": 2.0, "val_loss/a": 1.0, "val_loss/b": 3.0}
    with held_back() as lines:
        for number, loss in enumerate([5.0, 4.0, float("nan"), 4.0], 1):
            display.show_step(step(number, loss, **same))
        display.show_step(step(5, 2.0, **same, **validated))
    assert lines[-2:] == [
        "step 5/5  loss 2.0000  41,000 tokens/s  0:00:00 left  lr 1.00e-03  grad norm 0.5  "
        "trend -1.5000",
        "step 5: validation loss 2.0000 (a 1.0000, b 3.0000)",
    ]
