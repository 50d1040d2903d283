"""Pipeloom's command line."""

import sys
from pathlib import Path

# In a wheel the other packages (model, data, ...) live in _app, out of site-packages' top level.
_APP = Path(__file__).parent / "_app"
if _APP.is_dir():
    sys.path.insert(0, str(_APP))
