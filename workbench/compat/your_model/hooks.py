from workbench.studies.your_model import sides, torch_taps, verdict
from workbench.studies.your_model.sides import Arrays
from workbench.studies.your_model.torch_side import TorchSide

INPUT = torch_taps.INPUT
ROOT = sides.ROOT
rows = verdict.compare_taps


def tap(subject: TorchSide, given: Arrays | None = None, force: bool = True) -> Arrays:
    if given is None:
        return subject.discover()[0]
    taps = subject.taps(subject, given if force else None)
    return {name: x for name, x in taps.items() if name in given}
