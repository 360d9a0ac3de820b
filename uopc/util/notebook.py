"""Whether this process is a notebook."""

import sys
from typing import Any


def running_shell() -> Any:
    """IPython's shell, if this process is one. It does not import IPython."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
