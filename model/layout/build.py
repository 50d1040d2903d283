"""Make a layout: from what the user wrote, or by spreading the layers evenly."""

from collections.abc import Sequence

from conf.errors import UserError
from model.layout.lists import as_text, is_list, read_list
from model.layout.names import read_names
from model.layout.rules import check_count, check_divisible, check_order
from model.layout.stages import Layout
from model.layout.strings import read_string
from model.layout.text import MAX_BLOCKS, MAX_CHARACTERS, MAX_STAGES, LayoutText


def parse_layout(
    value: str | Sequence[object],
    pp: int,
    num_layers: int | None = None,
    mtp_layers: int | None = None,
) -> Layout:
    """Read a string, a list or a list's text. The layer counts, where given, must agree with it."""
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        raise UserError(
            f"parallel.layout is longer than {MAX_CHARACTERS:,} characters\n"
            "Shorten it with repeats, as in 'Et*3|(tt|)*29L'."
        )
    source = LayoutText(value if isinstance(value, str) else as_text(value))
    if is_list(source.text):
        tokens = read_names(read_list(source), source, num_layers, mtp_layers)
    else:
        tokens = read_string(source)
    check_order(tokens, source)
    check_count(tokens, source, "t", num_layers)
    check_count(tokens, source, "m", mtp_layers)
    check_divisible(tokens, source, pp)
    return Layout(tuple("".join(token.text for token in tokens).split("|")))


def even_layout(num_layers: int, mtp_layers: int, num_stages: int) -> Layout:
    """Left-over layers go to the first stages, since the last one also has the head to run."""
    if not 1 <= num_stages <= MAX_STAGES:
        raise UserError(
            f"a layout has 1 to {MAX_STAGES:,} stages, not {num_stages:,}\nChange parallel.pp."
        )
    if num_layers + mtp_layers + 2 > MAX_BLOCKS:
        raise UserError(
            f"the model has more than {MAX_BLOCKS:,} blocks\n"
            "Lower model.num_layers or model.mtp_layers."
        )
    each, left_over = divmod(num_layers, num_stages)
    stages = ["t" * (each + (stage < left_over)) for stage in range(num_stages)]
    stages[0] = "E" + stages[0]
    stages[-1] += "m" * mtp_layers + "L"
    return Layout(tuple(stages))
