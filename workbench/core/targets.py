"""The `target` parameter: the card to plan for, which by default is the attached Tenstorrent card."""

import contextlib
from typing import Annotated

import pydantic

from workbench.core import roofline
from workbench.core.errors import WorkbenchError
from workbench.core.host import hardware

USUAL = "p150"
CPU = "cpu"  # a search for the host needs no data sheet


def in_hand(device: str = "auto") -> str:
    """The name in params/devices/ of the card that `device` means; the usual one where it means no known card."""
    with contextlib.suppress(WorkbenchError):  # a dry run needs no device, and any other names its absence later
        card = roofline.card_of(hardware.resolve(device, ["tt"]).name)
        for name, known in roofline.cards().items():
            if known == card:
                return name
    return USUAL


def gpu_in_hand(device: str) -> roofline.Card:
    """Return the data sheet of that GPU. A plan for another maker's card would be of no use on it."""
    name = hardware.resolve(device, ["cuda"]).name
    if (card := roofline.card_of(name)) is None:
        raise WorkbenchError(f"there is no data sheet for {name}: give target, or add one to params/devices/")
    return card


def card_or_cpu(name: str) -> roofline.Card | None:
    """Return the card of that name, or None for "cpu", unless the project has a data sheet for it."""
    return None if name.lower() == CPU and CPU not in roofline.cards() else roofline.card(name)


def _target(value: object, info: pydantic.ValidationInfo) -> object:
    if value is not None and not isinstance(value, str):
        return value
    name = (value or "").strip().lower()
    return in_hand(info.data.get("device", "auto")) if name in ("", "auto") else name


Target = Annotated[str, pydantic.BeforeValidator(_target)]
