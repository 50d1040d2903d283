"""Recognizes that the host's memory has run out, which each library reports in its own way."""

import errno
import resource

_WORDS = (
    "can't allocate memory",
    "Cannot allocate memory",
    "bad_alloc",
    "can't start new thread",
)
# These mean out of memory only if a ulimit is set.
_WORDS_UNDER_A_LIMIT = (
    "failed to map segment",
    "cannot map zero-fill",
    "Resource temporarily unavailable",
    "without exception set",
    "without setting an exception",
)


def memory_limit_advice() -> str:
    """Advice on the shell's memory ulimit, or an empty string if there is none."""
    for flag, kind in ("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return (
                f"`ulimit {flag}` allows each process {limit / 2**30:.1f} GiB. Raise it, as with "
                f"`ulimit {flag} unlimited`, or ask the job's scheduler for more."
            )
    return ""


def out_of_memory(error: BaseException | None, who: str) -> str | None:
    """The message for the user, if `error` or one of its causes means out of host memory."""
    advice = memory_limit_advice()
    words = (*_WORDS, *(_WORDS_UNDER_A_LIMIT if advice else ()))
    while error:
        lines = [line for line in str(error).splitlines() if any(w in line for w in words)]
        if lines or isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM:
            usual = "Free some, or lower parallel.memory_limit_gib: the plan then names what fits."
            cause = f": {lines[0]}" if lines else ""
            return f"{who} ran out of host memory{cause}\n{advice or usual}"
        error = error.__cause__ or error.__context__
    return None
