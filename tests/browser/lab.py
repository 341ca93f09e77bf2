"""A real JupyterLab on loopback, and a notebook open in a browser."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys

import nbformat
import psutil
from playwright.sync_api import expect

from tests.kernel import PATIENCE, ROOT, is_running, wait_until

NUMBERED = re.compile(r"\[\d+\]")
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # or cells out of sight are not in the page
}
START = """
%load_ext nbgpu
%gpu_pool -n 2
import os, time

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


class Server:
    """Keeps all its files in `home`, reads none of the user's, and asks nothing of the internet."""

    def __init__(self, home):
        self.folder = home / "notebooks"
        self.folder.mkdir()
        self.log = home / "server.log"
        self.token = secrets.token_hex()
        for name, settings in SETTINGS.items():
            path = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._start(home, port)

    def _start(self, home, port):
        config = {
            "ServerApp": {
                "ip": "127.0.0.1",
                "port": port,
                "port_retries": 0,
                "allow_root": True,
                "root_dir": str(self.folder),
                "jpserver_extensions": {"jupyter_lsp": False, "jupyter_server_terminals": False},
            },
            "LabApp": {
                "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
                "news_url": None,
                "extension_manager": "readonly",
                "expose_app_in_browser": True,
            },
        }
        (home / "config.json").write_text(json.dumps(config))
        folders = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        env = {**os.environ, "JUPYTER_TOKEN": self.token, "PYTHONPATH": str(ROOT)}
        env |= {name: str(home / folder) for name, folder in folders.items()}
        env.pop("PYTEST_CURRENT_TEST", None)
        command = [sys.executable, "-m", "jupyterlab", "--no-browser", f"--config={home / 'config.json'}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=env, cwd=home, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_until(lambda: self.process.poll() is not None or "is running at" in self.log.read_text())
        assert self.process.poll() is None, self.log.read_text()

    def close(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        self.process.wait(PATIENCE)
        wait_until(lambda: not any(map(is_running, children)))


class Lab:
    """One browser tab."""

    def __init__(self, page, server, screenshots):
        self.page = page
        self.server = server
        self.screenshots = screenshots

    def new(self, name, *sources):
        cells = [nbformat.v4.new_code_cell(source.strip()) for source in sources]
        self.open(name, nbformat.v4.new_notebook(cells=cells))

    def open(self, name, notebook):
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.server.folder / name)
        self.page.goto(f"{self.server.url}/lab/tree/{name}?reset&token={self.server.token}")
        self._wait_for_kernel()
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def _wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")

    def command(self, name, **arguments):
        """Start one of JupyterLab's commands, and do not wait for it."""
        self.page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments])

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea")

    def start(self, index):
        self.cell(index).locator(".jp-InputPrompt").click()
        self.page.keyboard.press("Control+Enter")
        return self.output(index)

    def finish(self, index):
        expect(self.cell(index).locator(".jp-InputPrompt")).to_have_text(NUMBERED)
        return self.output(index)

    def run(self, index):
        self.start(index)
        return self.finish(index)

    def press_stop(self):
        self.page.locator("[data-command='notebook:interrupt-kernel']:visible").first.click()

    def save(self, name):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.server.folder / name, as_version=4)

    def reload(self):
        """Load the page anew, with what was last saved. The kernel goes on."""
        self.page.reload()
        self._wait_for_kernel()
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def outputs(self, index):
        return self.output(index).locator(".jp-OutputArea-child")

    def use_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def photograph(self, name):
        self.page.screenshot(path=self.screenshots / f"{name}.png")

    def photograph_cell(self, index, name):
        """Take a picture of a cell, without the marks of the active cell or of the pointer."""
        self.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
        self.page.mouse.move(0, 0)
        self.cell(index).screenshot(path=self.screenshots / f"{name}.png")

    def close(self):
        self.page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll()")
        self.page.close()
