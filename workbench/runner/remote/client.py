"""The near side: jobs on several hosts at once, their progress, and their run folders brought back."""

import base64
import collections
import dataclasses
import json
import os
import re
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from workbench.core import record
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.host import files, progress, provenance
from workbench.runner.remote import agent
from workbench.runner.remote.hosts import Host
from workbench.runner.remote.transport import Pipe, SlurmJob, Transport


@dataclasses.dataclass
class RemoteJob:
    """One run on one host. With no notebook, it fetches what earlier jobs left there."""

    host: str
    notebook: Path | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    label: str = ""  # what tells it from the others of a suite
    folders: list[Path] = dataclasses.field(default_factory=list)
    error: str | None = "not started"

    def request(self) -> dict[str, Any]:
        request = {"version": agent.version(), "commit": provenance.git_commit(Path(agent.__file__))}
        if self.notebook is None:
            return request
        resume = self.params.get("resume")
        return request | {
            "job": secrets.token_hex(8),
            "study": self.notebook.stem,
            "notebook": files.read_text(self.notebook),
            "source": provenance.of_notebook(self.notebook),
            "params": self.params,
            "client_files": [name for name, value in self.params.items() if _is_file(value)],
            "resume": record.load(Path(resume).expanduser()) if resume else None,
        }


def _is_file(value: object) -> bool:
    """A word with no dot or slash, such as cpu, is not taken for a file that happens to have its name."""
    return (
        isinstance(value, str) and bool(re.search(r"/|\.[a-zA-Z]", value)) and os.path.exists(os.path.expanduser(value))
    )


class Client:
    def __init__(self, hosts: dict[str, Host], out: Path, loose_files: bool = False) -> None:
        """With `loose_files`, what a study puts beside the run folders is kept too."""
        self.hosts, self.out, self.loose_files = hosts, out, loose_files
        self.active: set[Transport] = set()
        self.stopping = threading.Event()

    def run_all(self, jobs: list[RemoteJob]) -> None:
        """Hosts work in parallel, each through its jobs in turn; Slurm gets all of its jobs at once."""
        queues = collections.defaultdict(list)
        for job in jobs:
            queues[id(job) if self.hosts[job.host].slurm else job.host].append(job)
        with ThreadPoolExecutor(min(len(queues), 64)) as pool:
            futures = [pool.submit(list, map(self.run, queue)) for queue in queues.values()]
            while not all(future.done() for future in futures):
                try:
                    wait(futures)
                except KeyboardInterrupt:
                    progress.say("stopping; what has finished is still brought back")
                    self.stopping.set()
                    for transport in list(self.active):
                        transport.stop()
        for future in futures:
            future.result()

    def run(self, job: RemoteJob) -> None:
        if self.stopping.is_set():
            return
        try:
            host, request = self.hosts[job.host], job.request()
            slurm_folder = self.out / ".slurm" / request.get("job", "")
            transport: Transport = SlurmJob(host, request, slurm_folder) if host.slurm else Pipe(host, request)
            self.active.add(transport)
            received = False
            try:
                received = self._follow(job, transport)
            finally:
                self.active.discard(transport)
                transport.close(received)
        except WorkbenchError as error:
            job.error = str(error)
        progress.say(f"[{job.host}] {job.error or 'done'}")

    def _follow(self, job: RemoteJob, transport: Transport) -> bool:
        """True once the job has ended and every file is here."""
        noise: collections.deque[str] = collections.deque(maxlen=2)  # what ssh or a shell said last
        failure, started = None, False
        for line in transport.lines():
            try:
                message = json.loads(line.removeprefix(agent.MARK)) if line.startswith(agent.MARK) else {"noise": line}
            except ValueError:  # cut off with the connection
                continue
            started |= "noise" not in message
            if "error" in message:
                raise WorkbenchError(one_line(message["error"]))
            if "done" in message:
                job.error = (failure or f"exit status {message['done']}") if message["done"] else None
                return True
            if "file" in message:
                self._store(job, message["file"], base64.b64decode(message["data"]))
            elif (text := message.get("log", "")).startswith("error: "):
                failure = text.removeprefix("error: ")
            elif text and not text.startswith("report: "):
                progress.say(f"[{job.host}] {text}")
            elif message.get("noise", "").strip():
                noise.append(line.strip())
        if self.hosts[job.host].slurm:
            raise WorkbenchError(
                one_line(f"the job ended early: {' '.join(noise) or 'it was cancelled, or out of time'}")
            )
        if started:
            raise WorkbenchError(
                f"the connection dropped, and the run may go on; later, run: workbench fetch {job.host}"
            )
        raise WorkbenchError(one_line(f"cannot start the workbench there: {' '.join(noise) or 'it gave no answer'}"))

    def _store(self, job: RemoteJob, name: str, data: bytes) -> None:
        relative = Path(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise WorkbenchError(f"it sent a file outside its run folder: {name}")
        path = self.out / relative
        if len(relative.parts) < 3:
            if self.loose_files and not path.exists():
                files.write_atomic(path, data)
            return
        files.write_atomic(path, data)
        if len(relative.parts) == 3 and relative.name == "record.json" and path.parent not in job.folders:
            job.folders.append(path.parent)
