"""What every layout must obey, whichever way it was written."""

from conf.messages import counted
from model.layout.text import LayoutText, Token

_COUNTED = {
    "t": ("decoder layer", "model.num_layers"),
    "m": ("multi-token-prediction layer", "model.mtp_layers"),
}


def check_order(tokens: list[Token], source: LayoutText) -> None:
    """Without its bars, a layout is `E`, any number of `t`, any number of `m`, and `L`."""
    if not tokens:
        raise source.error(
            "is empty", Token("", 0, 0), "Give a layout such as 'Et*3|t*3L', or 'even', or 'auto'."
        )
    if tokens[0].text != "E":
        raise source.error(
            "does not start with the embedding",
            next((token for token in tokens if token.text == "E"), tokens[0]),
            "Put E, the embedding, first on the first stage.",
        )
    if tokens[-1].text != "L":
        raise source.error(
            "does not end with the loss",
            next((token for token in tokens if token.text == "L"), tokens[-1]),
            "Put L, the loss, last on the last stage, with no '|' after it.",
        )
    after_mtp = False
    for token in tokens[1:-1]:
        if token.text == "E":
            raise source.error("has a second embedding", token, "Keep only the first E.")
        if token.text == "L":
            raise source.error("has a loss before its end", token, "Keep only the last L.")
        if token.text == "t" and after_mtp:
            raise source.error(
                "has a decoder layer after a multi-token-prediction layer",
                token,
                "Put every t before the first m.",
            )
        after_mtp |= token.text == "m"


def check_count(tokens: list[Token], source: LayoutText, letter: str, wanted: int | None) -> None:
    found = [token for token in tokens if token.text == letter]
    if wanted is None or len(found) == wanted:
        return
    name, key = _COUNTED[letter]
    too_many = len(found) > wanted
    raise source.error(
        f"has {counted(len(found), name)}, but the model has {wanted} ({key})",
        found[wanted] if too_many else (found or tokens)[-1],
        f"{'Remove' if too_many else 'Add'} {counted(abs(len(found) - wanted), name)}"
        f" ('{letter}'), or set parallel.layout=even.",
    )


def check_divisible(tokens: list[Token], source: LayoutText, pp: int) -> None:
    bars = [token for token in tokens if token.text == "|"]
    stages = len(bars) + 1
    if stages % pp == 0:
        return
    divisors = [n for n in range(2, stages + 1) if stages % n == 0] or [1]
    nearest = sorted(sorted(divisors, key=lambda n: abs(n - pp))[:2])
    left_over = stages % pp
    remove = f" or remove {left_over}" if stages > pp else ""
    raise source.error(
        f"has {counted(stages, 'stage')}, which parallel.pp={pp} does not divide",
        bars[-left_over] if stages > pp else tokens[-1],
        f"Add {counted(pp - left_over, 'stage')}{remove} (a stage may be empty),"
        f" or set parallel.pp to {' or '.join(map(str, nearest))}.",
    )
