import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from data.reference import reference_paragraphs
from data.tokenizing.tokenizer import load_tokenizer
from tests.data.helpers import read_megatron

NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.system
def test_prepare_gives_the_ids_of_transformers_and_stored_files_keep_them(cli, tmp_path):
    text = "\n\n".join(reference_paragraphs()) + " 1234567 naïve 你好 🙂"
    (tmp_path / "book.txt").write_text(text)
    # AutoTokenizer would choose GPT-2's class, which drops this tokenizer's splitting of digits.
    theirs = PreTrainedTokenizerFast.from_pretrained(NAME)
    ids = theirs(text)["input_ids"]

    finished = cli("prepare", "book.txt", "--output", "book", "--tokenizer", NAME)
    assert read_megatron(tmp_path / "book") == [[*ids, theirs.eos_token_id]]
    assert "unknown" not in finished.output

    tokenizer = load_tokenizer(NAME)
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_bytes(content)
    assert AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"] == ids
    assert load_tokenizer(str(tmp_path)).fingerprint == tokenizer.fingerprint
