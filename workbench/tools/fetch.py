"""Bring back the runs that a dropped connection left on hosts, finished or not."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import WorkbenchError
from workbench.core.host import settings
from workbench.report import runs
from workbench.runner.remote import client, hosts


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("workbench fetch", description=__doc__)
    parser.add_argument("names", nargs="+", metavar="HOST")
    parser.add_argument("--hosts", type=settings.find, help="by default params/hosts.yaml")
    parser.add_argument("--out", type=Path, default=runs.default_root(), help="by default outputs/")
    args = parser.parse_args(words)
    found = hosts.find(",".join(args.names).split(","), args.hosts)
    if any(host.slurm for host in found.values()):
        raise WorkbenchError("fetch needs a host that ssh reaches, such as the node that ran the Slurm job")
    jobs = [client.RemoteJob(name) for name in found]
    client.Client(found, args.out.expanduser().absolute()).run_all(jobs)
    print(*[str(folder) for job in jobs for folder in job.folders] or ["nothing was fetched"], sep="\n")
    return int(any(job.error for job in jobs))
