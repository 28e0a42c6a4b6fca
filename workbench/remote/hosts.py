"""The hosts file. What is in it is the only text that ever reaches a far shell, and each word is quoted."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import pydantic

from workbench import files
from workbench.errors import WorkbenchError
from workbench.parameters import AnyPath, Strict

Word = Annotated[str, pydantic.StringConstraints(pattern=r"^[^\s]+$")]  # it goes on an #SBATCH line


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


class Slurm(Strict):
    partition: Word | None = None
    constraint: Word | None = None
    gres: Word | None = None
    account: Word | None = None
    time_min: pydantic.PositiveInt = 60
    cpus: pydantic.PositiveInt | None = None
    mem: Word | None = None
    exclusive: bool = False


class Host(Strict):
    ssh: str | None = None  # a destination as ssh takes it; by default the host's name
    ssh_config: AnyPath | None = None
    slurm: Slurm | None = None
    python: str | None = None
    folder: str | None = None  # where ports and relative paths are found
    env: dict[Annotated[str, pydantic.StringConstraints(pattern=r"^[A-Za-z_]\w*$")], str] = {}  # noqa: RUF012
    prefix: Annotated[list[str], pydantic.BeforeValidator(_words)] = []  # noqa: RUF012

    @property
    def interpreter(self) -> str:
        return self.python or ("python3" if self.ssh else sys.executable)

    def command(self) -> str:
        """The shell text that starts the agent."""
        variables = [f"{name}={quote(value)}" for name, value in self.env.items()]
        words = [
            "exec",
            "env",
            *variables,
            *map(quote, [*self.prefix, self.interpreter]),
            "-m",
            "workbench.remote.agent",
        ]
        return (f"cd {quote(self.folder)} && " if self.folder else "") + " ".join(words)


def quote(word: str) -> str:
    """A leading ~/ is the far user's home; all else is literal."""
    return '"$HOME"/' + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word)


def find(names: list[str], path: Path | None) -> dict[str, Host]:
    """`local` is this machine. Any other name that the file lacks goes to ssh, which has its own config."""
    default = files.project_root() / "params/hosts.yaml"
    known = files.read_data(path or default, dict[str, Host | None]) if path or default.exists() else {}
    hosts = {}
    for name in names:
        host = known.get(name) or Host()
        if name == "slurm" and not host.slurm:
            host = host.model_copy(update={"slurm": Slurm()})
        elif not host.slurm and not host.ssh and name != "local":
            host = host.model_copy(update={"ssh": name})
        if host.ssh and (host.slurm or not re.fullmatch(r"[\w.@:/\[\]%][-\w.@:/\[\]%]*", host.ssh)):
            raise WorkbenchError(
                f"host {name!r}: " + ("give ssh or slurm, not both" if host.slurm else "that is not a host name")
            )
        hosts[name] = host
    return hosts
