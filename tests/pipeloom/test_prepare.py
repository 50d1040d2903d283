import gzip
import os
import shlex
import signal
import threading

from hydra.core.override_parser.overrides_parser import OverridesParser

from pipeloom.commands.prepare import main
from tests.data.helpers import (
    as_bytes,
    read_megatron,
    save_tokenizer,
    train_tokenizer,
    write_jsonl,
    write_megatron,
)


def test_files_folders_and_globs_become_one_pair(cli, tmp_path):
    (tmp_path / "my books").mkdir()
    (tmp_path / "my books/é.txt").write_bytes("A book\r\n".encode("utf-16"))
    (tmp_path / "1.jsonl.gz").write_bytes(gzip.compress(b'{"Body": "one"}\n{"Body": ""}\n'))
    output = "new/v1.0 [é]"
    finished = cli("prepare", "my books", "--text-key", "body", "*.gz", "--output", f"{output}.bin")
    assert read_megatron(tmp_path / output) == as_bytes(["A book", "one"])
    assert "11 tokens in 2 documents; skipped 1 empty document" in finished.stdout
    assert finished.stderr == ""
    written = {path.name for path in (tmp_path / "new").iterdir()}
    assert written == {f"v1.0 [é]{end}" for end in (".bin", ".idx", ".pipeloom.json")}
    suggested = shlex.split(finished.stdout.partition("pipeloom train")[2])
    values = [each.value() for each in OverridesParser.create().parse_overrides(suggested)]
    assert values == [[output], "bytes"]


def test_a_mistake_gets_one_message_and_other_tools_files_stay(cli, tmp_path):
    write_megatron(tmp_path / "theirs", [[1, 2]])
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": \n')
    for arguments, problem in [
        (["--output", "out"], "a.jsonl, line 2: broken JSON"),
        (["--output", "theirs"], "theirs.bin exists"),
        (["--output", "folder/"], "is a folder"),
        ([], "required: --output"),
    ]:
        finished = cli("prepare", "a.jsonl", *arguments, status=2)
        assert problem in finished.stderr
        assert finished.output.count("error:") == 1
    assert read_megatron(tmp_path / "theirs") == [[1, 2]]
    assert not list(tmp_path.glob("*out*"))


def test_the_start_token_is_chosen_and_the_advice_names_the_choice(tmp_path, capsys):
    folder = save_tokenizer(
        tmp_path / "t", train_tokenizer("gpt2", ["</s>", "<s>"]), bos_token="<s>"
    )
    text = write_jsonl(tmp_path / "a.jsonl", ["a"])
    main([str(text), "--output", f"{tmp_path}/out", "--tokenizer", folder, "--add-bos", "True"])
    assert read_megatron(tmp_path / "out")[0][::2] == [1, 0]
    assert capsys.readouterr().out.endswith(" data.add_bos=true\n")


def stall_before_publishing():
    def stall(descriptor):
        print("stalled", flush=True)
        threading.Event().wait()

    os.fsync = stall


def test_a_killed_run_keeps_the_earlier_files_and_blocks_nothing(cli, start, tmp_path):
    command = ("prepare", write_jsonl(tmp_path / "a.jsonl", ["old"]), "--output", "out")
    cli(*command)
    write_jsonl(tmp_path / "a.jsonl", ["new", "text"])
    doomed = start(*command, setup=stall_before_publishing)
    doomed.wait_until(lambda: "stalled" in doomed.output)
    os.kill(doomed.pid, signal.SIGKILL)
    doomed.finish()
    assert read_megatron(tmp_path / "out") == as_bytes(["old"])
    assert "Replaced out.bin" in cli(*command).stdout
    assert read_megatron(tmp_path / "out") == as_bytes(["new", "text"])
    assert not list(tmp_path.glob(".*partial"))
