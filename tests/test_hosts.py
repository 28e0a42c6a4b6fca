"""Other hosts, through a real sshd and a real Slurm."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import servers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import BIN, ROOT, call, until, write_notebook

import workbench as wb
from workbench.core import record
from workbench.core.host import files
from workbench.runner.remote import agent, client, hosts, suite, transport

STUDY = """
import os, time, workbench as wb
run = wb.start_run("probe", wb.Params, globals())
run.add_row(text=text, wrapped=os.environ.get("WRAPPED"), job=os.environ.get("SLURM_JOB_PARTITION"), cwd=os.getcwd())
while wait_for and not os.path.exists(wait_for):
    time.sleep(0.1)
run.add_row(text="last")
run.finish("done")
"""
NASTY = "a 'b\" $(touch pwned); `touch pwned` \n é"


@pytest.fixture
def lab(tmp_path):
    write_notebook(tmp_path / "probe.ipynb", "text = None\nwait_for = None\nout = None", STUDY)
    (tmp_path / "far side").mkdir()
    (tmp_path / "wrap").write_text('#!/bin/sh\necho Welcome; WRAPPED="$WHO" exec "$@"')
    (tmp_path / "wrap").chmod(0o755)

    def write(**entries):
        shared = {"python": sys.executable, "folder": str(tmp_path / "far side"), "prefix": str(tmp_path / "wrap")}
        env = {"WORKBENCH_CACHE": str(tmp_path / "cache"), "WHO": "the $lab"}
        entries = {name: shared | entry | {"env": env | entry.get("env", {})} for name, entry in entries.items()}
        (tmp_path / "hosts.yaml").write_text(yaml.safe_dump(entries))
        return ["--hosts", "hosts.yaml"]

    return write


@pytest.mark.slow
def test_each_host_fails_or_succeeds_alone(lab, tmp_path):
    old = tmp_path / "old/device_workbench-0.0.1.dist-info"
    old.mkdir(parents=True)
    (old / "METADATA").write_text("Name: device-workbench\nVersion: 0.0.1")
    with servers.sshd(tmp_path) as (_, config):
        names = {
            "lab": {},
            "down": {},
            "stranger": {},
            "old": {"env": {"PYTHONPATH": str(old.parent)}},
            "bare": {"python": "/no/python"},
        }
        flags = lab(**{name: entry | {"ssh_config": str(config)} for name, entry in names.items()})
        words = ["workbench", "run", "probe.ipynb", "--text", NASTY, "--on", ",".join(names), *flags]
        result = call(words, tmp_path / "outputs", cwd=tmp_path)

    lines = {line.split()[0]: line for line in result.stdout.splitlines()}
    assert (result.code, result.record["status"]) == (1, "ok")
    assert str(result.folder) in lines["lab"]
    for name, cause in {"down": "refused", "stranger": "Host key", "old": "0.0.1", "bare": "/no/python"}.items():
        assert cause in lines[name]
    row = result.record["rows"][0]
    assert (row["text"], row["wrapped"], row["cwd"]) == (NASTY, "the $lab", str(tmp_path / "far side"))
    assert "done" in result.report
    assert not list(tmp_path.rglob("pwned")) + list((tmp_path / "cache/jobs").iterdir())


def rows_here(tmp_path):
    return [row for path in tmp_path.glob("outputs/probe/*/record.json") for row in record.load(path)["rows"]]


@pytest.mark.parametrize("event", ["dropped connection", "Ctrl-C"])
@pytest.mark.slow
def test_finished_rows_survive(lab, tmp_path, event):
    with servers.sshd(tmp_path) as (_, config):
        flags = lab(lab={"ssh_config": str(config)})
        words = [BIN / "workbench", "run", "probe.ipynb", "--wait-for", tmp_path / "go", "--on", "lab", *flags]
        options = {
            "stdout": subprocess.PIPE,
            "text": True,
            "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        }
        with subprocess.Popen(words, cwd=tmp_path, **options) as command:
            try:
                until(lambda: rows_here(tmp_path))
                if event == "Ctrl-C":
                    command.send_signal(signal.SIGINT)
                else:
                    psutil.Process(command.pid).children()[0].kill()
                table = command.communicate(timeout=120)[0]
            finally:
                (tmp_path / "go").touch()
        assert (command.returncode, len(rows_here(tmp_path))) == (1, 1)
        if event == "Ctrl-C":
            assert "interrupted" in table
            return
        assert "workbench fetch lab" in table
        until(lambda: list(tmp_path.glob("cache/jobs/*/ended")))
        fetched = call(["workbench", "fetch", "lab", *flags], tmp_path / "outputs", cwd=tmp_path)
    assert (fetched.code, fetched.record["status"], len(rows_here(tmp_path))) == (0, "ok", 2)


@pytest.mark.slow
def test_a_suite_on_slurm_and_here(lab, tmp_path):
    flags = lab(
        slurm={"slurm": {"partition": "bench", "constraint": "fast", "time_min": 5, "options": {"comment": "a b"}}},
        nowhere={"slurm": {"partition": "no"}},
    )
    runs = [{"study": "probe.ipynb", "matrix": {"text": [NASTY, 2]}, "hosts": "slurm"}, {"study": "probe.ipynb"}]
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump({"hosts": ["local", "nowhere"], "runs": runs}))
    with servers.slurm() as conf:
        result = call(
            ["workbench", "run", "suite.yaml", *flags], tmp_path / "outputs", {"SLURM_CONF": str(conf)}, cwd=tmp_path
        )
    found = {(row["text"], row["job"]) for row in rows_here(tmp_path) if "job" in row}
    assert found == {(NASTY, "bench"), (2, "bench"), (None, None)}, result.stdout
    assert (result.code, result.stdout.count(" ok ")) == (1, 3)
    assert "nvalid partition" in result.stdout.splitlines()[-1]
    sources = {json.loads(path.read_text())["source"]["file"] for path in tmp_path.glob("outputs/*/*/record.json")}
    assert sources == {"probe.ipynb"}  # which the command to repeat a run names, and not a passing copy


@given(
    st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])).filter(lambda s: not s.startswith("~/"))
)
def test_a_hosts_words_reach_the_shell_unchanged(word):
    assert subprocess.check_output(["sh", "-c", f"printf %s {hosts.quote(word)}"]) == os.fsencode(word)


def test_the_shipped_files_are_valid():
    found = hosts.find(["blackhole", "thor", "slurm", "other", "local"], ROOT / "params/hosts.example.yaml")
    assert [host.ssh for host in found.values()] == ["bench@blackhole.example.com", "thor", None, "other", None]
    assert len(suite.expand(suite.read(ROOT / "params/suites/smoke.yaml"), ["a", "b"])) == 8


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="not a host name"):
        hosts.find(["-V"], None)
    with pytest.raises(wb.WorkbenchError, match="limit is 1,000"):
        suite.expand(suite.Suite(runs=[{"study": "x", "matrix": {name: list(range(99)) for name in "abcdef"}}]), None)
    with pytest.raises(wb.WorkbenchError, match="outside"):
        client.Client({}, tmp_path / "out")._store(client.RemoteJob("lab"), "a/../../b", b"")


def test_an_entry_in_another_case_keeps_its_lock_wrapper(tmp_path):
    (tmp_path / "hosts.yaml").write_text("Blackhole: {ssh: localhost, prefix: ~/lock.sh}\nthor-1:")
    assert hosts.find(["blackhole"], tmp_path / "hosts.yaml")["blackhole"].prefix == ["~/lock.sh"]
    with pytest.raises(wb.WorkbenchError, match="did you mean thor-1"):
        hosts.find(["thor_1"], tmp_path / "hosts.yaml")


def test_slurm_gets_its_options_and_the_answers_are_opened_anew(tmp_path, monkeypatch):
    for name, script in (
        ("sbatch", f"cp $1 {tmp_path}/script; echo Submitted batch job 7"),
        ("srun", ""),
        ("squeue", ""),
    ):
        files.write_atomic(tmp_path / "bin" / name, f"#!/bin/sh\n{script}\n", 0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    slurm = hosts.Slurm(qos="high", cpus=2, options={"--mail-type": "END", "requeue": True, "nice": 1})
    job = transport.SlurmJob(hosts.Host(slurm=slurm), {}, tmp_path / "job")
    script = (tmp_path / "script").read_text()
    for option in ("qos=high", "cpus-per-task=2", "mail-type=END", "requeue", "nice=1"):
        assert f"#SBATCH --{option}\n" in script
    assert "wckey" not in script

    lines = job.lines()
    for text, line in (("one\ntw", "one"), ("one\ntwo\n", "two")):  # a new file each time, which no old handle sees
        files.write_atomic(job.answers, text)
        assert next(lines) == line
    with pytest.raises(wb.WorkbenchError, match="use time_min"):
        hosts.Slurm(options={"time": 5}).sbatch_options()


@pytest.mark.parametrize(
    "given", [{"port": "my_port.py:make"}, {"port": "my_port:make"}, {"checkpoint": "weights"}, {"sample": "obs.npz"}]
)
def test_a_file_that_the_far_host_lacks(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    for name in ("my_port.py", "weights", "obs.npz"):
        (tmp_path / name).touch()
    request = client.RemoteJob("far", ROOT / "notebooks/denoise.ipynb", given | {"device": "cpu"}).request()
    agent.require_files(request)
    (tmp_path / "far").mkdir()
    monkeypatch.chdir(tmp_path / "far")
    with pytest.raises(wb.WorkbenchError, match=f"which {next(iter(given))} names. Files are not sent"):
        agent.require_files(request)
