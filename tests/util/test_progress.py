import io
import sys
import time

import pytest

from uopc.util import progress


@pytest.mark.parametrize("is_a_terminal", [False, True])
def test_only_a_long_wait_on_a_terminal_shows_a_bar(monkeypatch, is_a_terminal):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_a_terminal
    progress.Progress("brief", "kernel").close()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)
    bar = progress.Progress("long", "kernel")
    bar.expect(3)
    while bar._timer.is_alive():
        time.sleep(0.01)
    bar.close()
    assert ("long" in screen.getvalue()) == is_a_terminal
    assert "brief" not in screen.getvalue()
