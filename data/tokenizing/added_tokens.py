"""The tokens that the files beside a tokenizer.json name, added as transformers 5 adds them."""

from typing import Any

from conf.errors import UserError
from conf.messages import shown
from data.tokenizing.tokenizer_files import ADDED_TOKENS, SETTINGS, SPECIAL_TOKENS, Files, json_in

# In the order in which they get their ids.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_LISTS = ("extra_special_tokens", "additional_special_tokens")


def add_tokens(backend: Any, files: Files, name: str) -> dict[str, str]:
    """Returns the token of each role, such as `eos_token`."""
    settings, older = json_in(files, SETTINGS, name), json_in(files, SPECIAL_TOKENS, name)
    try:
        if "added_tokens_decoder" in settings:  # then the older files are not read
            numbered = settings["added_tokens_decoder"].items()
            named, extra = _special_tokens(settings)
            listed = {int(number): _token(fields) for number, fields in numbered}
        else:
            # An extra_special_tokens hides the older list, so prefer the list in the settings.
            named, extra = _special_tokens(settings | older)
            extra = _special_tokens(settings)[1] or extra
            special = {str(token) for token in (*named.values(), *extra)}
            listed = {
                int(number): _token({"content": text, "special": text in special})
                for text, number in json_in(files, ADDED_TOKENS, name).items()
            } | backend.get_added_tokens_decoder()
        tokens = [listed[number] for number in sorted(listed)]
        known = {str(token) for token in (*tokens, *backend.get_added_tokens_decoder().values())}
        roles = {str(token) for token in named.values()}
        for token in (*named.values(), *extra):
            if str(token) not in known:
                known.add(str(token))
                tokens.append(token)
        for token in tokens:
            if str(token) in roles:
                token.special = True
        backend.add_tokens(tokens)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"cannot read the added tokens of {shown(name)}: {shown(error)}\n"
            f"Mend its {SETTINGS}, {SPECIAL_TOKENS} or {ADDED_TOKENS}, or download them again."
        ) from None
    return {role: str(token) for role, token in named.items()}


def _special_tokens(settings: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The special tokens that have a role, such as eos_token, and a list of the others."""
    own = [
        key for key in settings if key.endswith("_token") and isinstance(settings[key], str | dict)
    ]
    named = {key: settings[key] for key in (*_ROLES, *own) if settings.get(key)}
    extra: Any = next((settings[key] for key in _LISTS if settings.get(key)), [])
    if isinstance(extra, dict):
        named, extra = named | extra, []
    return {key: _special(value) for key, value in named.items()}, list(map(_special, extra))


def _special(value: str | dict[str, Any]) -> Any:
    return _token({"special": True} | ({"content": value} if isinstance(value, str) else value))


def _token(fields: dict[str, Any]) -> Any:
    from tokenizers import AddedToken

    if not isinstance(fields.get("content"), str):
        raise TypeError(f"{fields} has no text as its content")
    return AddedToken(**{flag: fields[flag] for flag in _FLAGS if flag in fields})
