"""A real JupyterLab in a real browser."""

import contextlib
import json
import os
import secrets

import pytest
import servers
from support import BIN, chromium, needed, until

from workbench.core import record
from workbench.core.host import lock
from workbench.tools import cli


class Lab:
    def __init__(self, page, url):
        self.page, self.url = page, url

    def open(self, study):
        self.page.goto(f"{self.url}&reset".replace("/lab?", f"/lab/tree/notebooks/{study}.ipynb?"))
        self.wait("app.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")

    def wait(self, condition):
        self.page.wait_for_function(
            f"() => {{ const app = window.jupyterapp; return app && {condition} }}", timeout=240_000
        )

    def command(self, name):
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)

    def set(self, **values):
        """Edit the parameters cell, and leave the notebook unsaved."""
        self.page.evaluate(
            """text => { const cell = window.jupyterapp.shell.currentWidget.model.cells.get(1).sharedModel;
                         cell.setSource(cell.getSource() + text) }""",
            "".join(f"\n{name} = {value!r}" for name, value in values.items()),
        )

    def execute(self, code, wait=True):
        """Return the error's text, if any."""
        return self.page.evaluate(
            """async ([code, wait]) => {
                const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                const done = kernel.requestExecute({code}).done;
                if (wait) return (await done).content.evalue }""",
            [code, wait],
        )

    def save(self):
        self.page.evaluate("async () => { await window.jupyterapp.shell.currentWidget.context.save() }")

    def run_all(self):
        self.page.evaluate("async () => { await window.jupyterapp.commands.execute('notebook:run-all-cells') }")


@contextlib.contextmanager
def jupyterlab(home):
    from playwright.sync_api import sync_playwright

    needed((BIN / "jupyter-lab").exists(), "JupyterLab")
    port, token = servers.free_port(), secrets.token_hex()
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    offline += ["--LabApp.extension_manager=readonly"]
    env = os.environ | {"JUPYTER_TOKEN": token, "JUPYTER_CONFIG_DIR": str(home / ".jupyter")}
    with servers.running(BIN / "jupyter-lab", *flags, *offline, cwd=home, env=env), sync_playwright() as playwright:
        until(lambda: servers.listening(port))
        page = playwright.chromium.launch(executable_path=chromium()).new_page()
        yield Lab(page, f"http://127.0.0.1:{port}/lab?token={token}")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("DEVICE_LOCK_TIMEOUT", "1")
    cli.main(["init", str(tmp_path)])
    return tmp_path


def runs(home, study):
    folders = sorted(home.glob(f"outputs/{study}/*"), key=lambda folder: record.load(folder)["started"])
    return [(folder, record.load(folder)) for folder in folders]


def locked():
    return lock.holder(lock.path_of("cpu"))


@pytest.mark.slow
def test_a_days_work(home):
    with jupyterlab(home) as lab:
        sweep_in_a_worker_and_compare(lab, home)
        edit_interrupt_and_restart(lab, home)


def sweep_in_a_worker_and_compare(lab, home):
    lab.open("conv_slices")
    lab.set(device="cpu", size="tiny", only="z0", cfg="auto")
    lab.run_all()
    ((folder, run),) = runs(home, "conv_slices")
    assert (run["status"], locked()) == ("ok", None)
    assert "<img" in (folder / "report.html").read_text()
    lab.save()

    lab.open("compare")
    lab.set(a=str(folder.relative_to(home)), b=str(folder))
    lab.run_all()
    assert runs(home, "compare")[0][1]["status"] == "ok"
    lab.save()


def edit_interrupt_and_restart(lab, home):
    lab.open("denoise")
    lab.set(size="tiny", device="cpu", reps=5)
    lab.run_all()
    lab.set(version="n15")
    lab.run_all()
    (_, first), (folder, second) = runs(home, "denoise")
    assert [(run["status"], run["params"]["version"]) for run in (first, second)] == [("ok", "n16"), ("ok", "n15")]
    assert not locked()
    report = (folder / "report.html").read_text()
    assert (report.count("<img"), "Check it, and time it" in report, "N1.6" in report) == (6, True, False)
    assert "version = 'n15'" in "".join(json.loads((folder / "notebook.ipynb").read_text())["cells"][1]["source"])
    assert lab.page.locator(".jp-OutputArea-output table, .jp-OutputArea-output p.note").count()

    lab.execute("s = wb.open_session('cpu')")
    lab.execute("s = wb.open_session('cpu')")
    lab.execute("a typo")
    assert locked()
    lab.execute("open('busy', 'w').close(); __import__('time').sleep(600)", wait=False)
    until((home / "notebooks/busy").exists)
    lab.command("notebook:interrupt-kernel")
    until(lambda: not locked())

    assert not lab.execute("run = wb.start_run('denoise', study.Params, globals()); run.open_session()")
    assert locked()
    lab.command("notebook:restart-kernel")
    lab.page.locator(".jp-Dialog .jp-mod-accept").click()
    until(lambda: not locked())
    until(lambda: runs(home, "denoise")[-1][1]["status"] == "failed")
