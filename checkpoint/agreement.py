"""Work that either succeeds on all ranks or raises the same error on all of them."""

import traceback
from collections.abc import Callable
from typing import Any

from checkpoint.damage import DamagedCheckpoint
from conf.errors import UserError

Gather = Callable[[Any], list[Any]]  # an all-gather of JSON values

# In order of priority. Damage is last: it makes a resume fall back to an older checkpoint, which
# must not hide another rank's failure.
_ERRORS = (RuntimeError, UserError, DamagedCheckpoint)


def together(gather: Gather, work: Callable[[], Any]) -> list[Any]:
    """Run `work` on every rank and return each rank's result, a JSON value."""
    outcome: dict[str, Any]
    try:
        outcome = {"result": work()}
    except UserError as error:
        kind = DamagedCheckpoint if isinstance(error, DamagedCheckpoint) else UserError
        outcome = {"error": [_ERRORS.index(kind), str(error)]}
    except Exception:
        outcome = {"error": [_ERRORS.index(RuntimeError), traceback.format_exc()]}
    outcomes = gather(outcome)
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        index, message = min(errors)
        raise _ERRORS[index](message)
    return [outcome["result"] for outcome in outcomes]
