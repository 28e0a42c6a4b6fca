import gc
import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or else each full collection walks every framework that the tests import


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def private_machine_state(tmp_path_factory):
    """Tests never wait on a user's lock, nor leave their ceilings in a user's cache."""
    os.environ["WORKBENCH_LOCK_DIR"] = str(tmp_path_factory.mktemp("locks"))
    os.environ["WORKBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    seed_ceilings()


def seed_ceilings():
    """Rates that no test machine beats, so that only test_ceilings spends time on probes."""
    from workbench.core import measured
    from workbench.core.host import files, hardware

    rates = {"read": 2000, "float32": 20, "bf16": 20, "fp16": 20, "int8": 40}
    known = {what: vars(measured.Best(rate, trusted=True)) for what, rate in rates.items()}
    files.write_atomic(measured._path(hardware.resolve("cpu")), json.dumps(known))


@pytest.fixture(scope="session", autouse=True)
def quick_commands():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or else each command compiles the package again
    paths = [str(Path(__file__).parent / "absent"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the shared folder is not beside the checkout")
    return folder
