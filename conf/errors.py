"""The one error type that users see without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings or files. The command prints it once and exits with 2.

    The first line says what is wrong and where; the last line says the way out.
    """
