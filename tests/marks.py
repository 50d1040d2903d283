import pytest


def slow(*values, unless=False):
    """A case of a matrix that only `make test-system` runs."""
    return pytest.param(*values, marks=[] if unless else [pytest.mark.system])
