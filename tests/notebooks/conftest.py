"""A real Jupyter kernel, and a real browser."""

import json
import os
import shutil
import sys

import pytest
from selenium import webdriver

from tests.support.paths import ROOT


@pytest.fixture
def kernel_name(tmp_path, monkeypatch):
    """A kernel of this Python and this checkout, whatever else is installed, with a cold cache."""
    folder = tmp_path / "kernels" / "uopc-tests"
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "uopc", "language": "python"}
    (folder / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("UOPC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return folder.name


class Browser:
    def __init__(self, driver):
        self.driver, self._url = driver, None

    def open(self, path):
        self.driver.get("about:blank")
        self.complaints()
        self._url = path.as_uri()
        self.driver.get(self._url)

    def complaints(self):
        """The console's messages and the page's requests, since the last call."""
        found = [f"console: {entry['message']}" for entry in self.driver.get_log("browser")]
        for entry in self.driver.get_log("performance"):
            event = json.loads(entry["message"])["message"]
            if event["method"] in ("Network.requestWillBeSent", "Network.webSocketCreated"):
                url = event["params"].get("request", event["params"])["url"]
                if url != self._url and not url.startswith("data:"):
                    found.append(f"request: {url}")
        return found

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, selector, place=0):
        element = self.all(selector)[place]
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def start_chromium():
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    assert None not in (chromium, chromedriver), "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync disable-dev-shm-usage window-size=1440,1000"
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):  # Root cannot have one.
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(chromedriver))


@pytest.fixture(scope="session")
def browser():
    with start_chromium() as driver:
        yield Browser(driver)
