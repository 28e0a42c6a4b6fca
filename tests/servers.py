"""A real sshd and a real one-node Slurm, on loopback, with their own keys and state."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import needed, until


def program(name):
    return needed(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()


@contextlib.contextmanager
def sshd(folder):
    """Gives the server, and an ssh config with the hosts lab, stranger (whose key is not known) and down."""
    daemon, port = program("sshd"), free_port()
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "StrictModes no\nPasswordAuthentication no\nPidFile none\nUsePAM yes\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host down\n Port {free_port()}\nHost stranger\n UserKnownHostsFile {folder}/none\n"
        f"Host *\n HostName 127.0.0.1\n Port {port}\n IdentityFile {folder}/user\n UserKnownHostsFile {folder}/known\n"
    )
    with running(daemon, "-D", "-f", folder / "sshd_config") as server:
        until(lambda: listening(port))
        yield server, folder / "config"


@contextlib.contextmanager
def slurm():
    """Gives the path for SLURM_CONF. The partition is `bench`, and its node has the feature `fast`."""
    daemons = {name: program(name) for name in ("munged", "slurmctld", "slurmd")}
    if os.geteuid() != 0:
        pytest.skip("Slurm's daemons need root")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:  # short: it holds a socket
        key, conf = Path(folder, "key"), Path(folder, "slurm.conf")
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        conf.write_text(f"""
ClusterName=test
SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmUser={getpass.getuser()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 NodeHostname=localhost Port={free_port()} CPUs=2 Features=fast
PartitionName=bench Nodes=node State=UP
""")
        env = os.environ | {"SLURM_CONF": str(conf)}
        state = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "log", "seed")]
        stack.enter_context(
            running(daemons["munged"], "-F", "-f", f"--socket={folder}/munge", f"--key-file={key}", *state)
        )
        until(Path(folder, "munge").exists)
        stack.enter_context(running(daemons["slurmctld"], "-D", env=env))
        stack.enter_context(running(daemons["slurmd"], "-D", "-N", "node", env=env))
        until(
            lambda: subprocess.run(["sinfo", "-h", "-o", "%t"], env=env, capture_output=True).stdout.strip() == b"idle"
        )
        yield conf
