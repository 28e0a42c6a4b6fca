"""A port's taps, in its own names, layout and padding, brought to the reference's. A dump is a file of them."""

import io
import pickle
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import numpy as np
import pydantic
import yaml

from workbench.backends.recording import Value
from workbench.core import arrays, formats
from workbench.core.errors import WorkbenchError, nearest, one_line, require
from workbench.core.host import files
from workbench.core.host.settings import AnyPath, checked


def read_names(value: Any) -> dict[str, str]:
    """Read tap names from a mapping, from YAML text, or from a YAML or JSON file."""
    if isinstance(value, Mapping):
        return {str(theirs): str(ours) for theirs, ours in value.items()}
    if not str(value).lstrip().startswith("{"):
        path = pydantic.TypeAdapter(AnyPath).validate_python(value)
        if not path.is_file():
            raise WorkbenchError(f"there is no file {path}")
        return files.read_data(path, dict[str, str])
    try:
        return yaml.load(value, yaml.BaseLoader)  # all text: a Sequential's modules are named 0 and 1.10
    except yaml.YAMLError:
        raise WorkbenchError("write it as {yours: ours, ...}, or name a YAML or JSON file") from None


TapNames = Annotated[dict[str, str], checked(read_names)]  # the parameter tap_names: theirs to the reference's


def read(dump: Any) -> dict[str, np.ndarray]:
    """Return the taps of a dict, or of an .npz, .pt or .safetensors file. No code in the file is run."""
    if not isinstance(dump, Mapping):
        path = Path(dump).expanduser()
        if path.suffix.lower() not in READERS:
            return files.read_npz(path)
        dump = _read_tensors(path)
    found = {}
    for name, value in dump.items():
        tensors = {at: x for at, x in arrays.leaves(value).items() if arrays.is_tensor(x)}
        if not tensors and isinstance(value, list | int | float):
            tensors = {"": value}
        for i, (at, x) in enumerate(tensors.items()):  # as a hook is given a module's several outputs
            found[f"{name}{at if i else ''}"] = arrays.to_numpy(x)
    return found


def is_unordered(dump: Any) -> bool:
    """Tell whether a dump has lost the order in which its taps were made."""
    return not isinstance(dump, Mapping) and Path(dump).suffix.lower() == ".safetensors"


def _read_tensors(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise WorkbenchError(f"there is no file {path}")
    files.refuse_lfs_pointer(path)
    try:
        content = READERS[path.suffix.lower()](path)
    except WorkbenchError:
        raise
    except pickle.UnpicklingError:
        raise WorkbenchError(f"{path} is corrupt, or holds objects that are not tensors: save a dict of them") from None
    except Exception as error:  # each library has its own
        raise WorkbenchError(f"cannot read {path}: {one_line(error, 200)}") from None
    return content if isinstance(content, Mapping) else {"output": content}


def _read_pt(path: Path) -> Any:
    return require("torch", "torch").load(path, map_location="cpu", weights_only=True)


def _read_safetensors(path: Path) -> Any:
    return require("safetensors.numpy", "torch").load_file(path)  # ml_dtypes has taught numpy bf16


READERS = {".pt": _read_pt, ".pth": _read_pt, ".safetensors": _read_safetensors}


def narrowest_format(taps: Mapping[str, np.ndarray]) -> str:
    """Return the format of most of the values: a bf16 model keeps some, such as angles, in float32."""
    floats = [x for x in taps.values() if x.dtype.kind == "f"]
    for dtype in ("bf16", "fp16"):
        exact = [x for x in floats if np.array_equal(formats.round_to(x, dtype), x, equal_nan=True)]
        if 2 * sum(x.size for x in exact) > sum(x.size for x in floats):
            return dtype
    return "float32"


def require_known(names: Mapping[str, str], known: Collection[str]) -> None:
    for theirs, ours in names.items():
        if ours not in known:
            advice = nearest(ours, known).partition(" (choose")[0]
            raise WorkbenchError(f"tap_names maps {theirs} to {ours}, which is no tap of the reference: {advice}")


def reference_name(theirs: str, names: Mapping[str, str]) -> str:
    return names.get(theirs, re.sub(r"^(io\.)?(tap\.)?", "", str(theirs)))


def contiguous(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x, np.float32 if x.dtype == np.float16 else None)


def values_of(taps: Mapping[str, np.ndarray]) -> list[Value]:
    """List a dump's values. Hooks store one tensor under several names, one after the other."""
    values: list[Value] = []
    for tap, x in taps.items():
        if not values or not np.array_equal(values[-1].data, x):
            values.append(Value(contiguous(x), tap))
        values[-1].taps.append(tap)
    return values


def rename(taps: Mapping[str, Any], names: Mapping[str, str], aliases: Mapping[str, str]) -> dict[str, np.ndarray]:
    """The taps on the host, under the reference's names. `aliases` apply once a leading `io.` or `tap.` is off."""
    named: dict[str, str] = {}
    for theirs in taps:
        ours = reference_name(theirs, names)
        ours = ours if theirs in names else aliases.get(ours, ours)
        if ours in named:
            raise WorkbenchError(f"{named[ours]} and {theirs} both stand for the tap {ours}")
        named[ours] = theirs
    return {ours: arrays.to_numpy(taps[theirs]) for ours, theirs in named.items()}


def require_a_tap(taps: Collection[str], known: Collection[str], source: str) -> None:
    if not any(tap in known for tap in taps):
        example = next((tap for tap in known if not tap.endswith(")")), next(iter(known), "none"))
        raise WorkbenchError(
            f"{source} has no tap that the reference has, such as {example}: "
            f"map its names ({one_line(', '.join(taps), 120) or 'it has none'}) with tap_names"
        )


def numbers(name: str, x: np.ndarray) -> np.ndarray:
    """With 16-bit floats widened."""
    if x.dtype == np.dtype("V2"):  # how numpy stores bf16
        return x.view(ml_dtypes.bfloat16).astype(np.float32)
    if x.dtype.kind not in "fiub":
        raise WorkbenchError(f"{name} holds {x.dtype}, not numbers")
    return x.astype(np.float32) if x.dtype == np.float16 else x


def crop(x: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    """`x` without the padding at the end of each axis; None where it is too small."""
    if x.ndim != len(shape) or any(have < need for have, need in zip(x.shape, shape, strict=True)):
        return None
    return x[tuple(slice(need) for need in shape)]


def closest(layouts: Sequence[np.ndarray], wanted: np.ndarray) -> np.ndarray:
    """Where a tap's shape fits several layouts, its values decide."""
    if len(layouts) == 1:
        return layouts[0]
    return min(layouts, key=lambda x: distance(x, wanted))


def distance(x: np.ndarray, wanted: np.ndarray) -> float:
    """A rough relative error, for telling what a tensor is. Masks' fills are cut short, and NaN is far."""
    a, b = (np.clip(np.nan_to_num(y.astype(np.float32), nan=1e3), -1e3, 1e3) for y in (x, wanted))
    return float(np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30))


def fit(x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`x` in the shape of `wanted`. It may have padding, axes of size 1, its rows merged, or its channels last.

    A tap that fits no layout keeps its shape, for the check to report.
    """
    is_cube = x.ndim > 3 and x.shape == np.moveaxis(x, 1, -1).shape  # which has one shape in both layouts
    if not x.size or (x.shape == wanted.shape and not is_cube):
        return x
    layouts = _unpadded(x, wanted.shape)
    if wanted.ndim > 2:
        channels_last = np.moveaxis(wanted, 1, -1).shape
        layouts += [np.moveaxis(y, -1, 1) for y in _unpadded(x, channels_last)]
    return np.ascontiguousarray(closest(layouts, wanted)) if layouts else x


def fit_output(x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Fit a model's input or output. Only whole tiles are cropped, since more rows may be more data."""
    lengths = zip(x.shape[:-3:-1], (*wanted.shape[::-1], 1, 1), strict=False)
    is_tiled = all(have == need or have % formats.TILE == 0 for have, need in lengths)
    return fit(x, wanted) if x.shape != wanted.shape and (x.size == wanted.size or is_tiled) else x


def _unpadded(x: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Each way in which `x` may hold a tensor of that shape."""
    x = np.atleast_2d(x)
    *batch, rows, channels = (1, 1, *shape)
    matrices = int(np.prod(batch))
    merged = crop(x.reshape(-1, x.shape[-1]), (matrices * rows, channels))
    one_by_one = crop(x.reshape(-1, *x.shape[-2:]), (matrices, rows, channels))
    return [y.reshape(shape) for y in (merged, one_by_one) if y is not None]


def save(path: Path, taps: Mapping[str, np.ndarray]) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # np.savez would take a tap named `file` for its own argument
        for name, x in taps.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(x), allow_pickle=False)
    files.write_atomic(path, content.getvalue())


def renamed(path: str, names: Mapping[str, str]) -> str:
    """`path` with the longest of `names` that starts it replaced."""
    for theirs in sorted(names, key=len, reverse=True):
        if f"{path}.".startswith(f"{theirs}."):
            return (names[theirs] + path.removeprefix(theirs)).lstrip(".")
    return path
