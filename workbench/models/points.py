"""Point clouds as people have them: PCD, PLY, .npy, and the headerless .bin of KITTI and nuScenes."""

import io
import os
import re
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workbench.core.errors import RunWarning, WorkbenchError, one_line
from workbench.core.host import files, hardware
from workbench.models import points_bin

Columns = dict[str, np.ndarray]
Fields = Sequence[tuple[str, np.dtype, int]]  # name, type, values a point

NAMES = ("x", "y", "z", "intensity")
INTENSITIES = ("intensity", "scalar_intensity", "i", "reflectivity", "reflectance", "remission")
MAX_COLUMNS = 32
MOST_MOVED_M = 0.001  # by rounding to float32, without a warning
PLY_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}


def read_points(
    path: str | os.PathLike[str], stride: int | None = None, origin: Sequence[float] = (0, 0, 0)
) -> np.ndarray:
    """Every finite point, in file order, as float32 [N, 4]: x, y, z and an intensity in 0..1 (0 where absent).

    `stride` is the number of floats a point in a headerless file. It is needed only where the data cannot tell.
    `origin` is subtracted before the coordinates are narrowed, which keeps a map's millimetres.
    """
    points, caveats = read(path, stride, origin)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return points


def read(
    path: str | os.PathLike[str], stride: int | None = None, origin: Sequence[float] = (0, 0, 0)
) -> tuple[np.ndarray, list[str]]:
    """`read_points`, with its warnings as values."""
    path = Path(path).expanduser()
    if np.shape(origin) != (3,):
        raise WorkbenchError(f"origin={origin!r} is not an x, a y and a z")
    files.refuse_lfs_pointer(path)
    try:
        hardware.require_memory(4 * path.stat().st_size, "reading it")
        points, caveats = _points(_columns(path.read_bytes(), path.suffix.lower(), stride), origin)
    except OSError as error:
        raise WorkbenchError(f"cannot read {path}: {error.strerror}") from None
    except WorkbenchError as error:
        raise WorkbenchError(f"cannot read {path}: {error}") from None
    return points, [RunWarning("points", f"{path}: {caveat}") for caveat in caveats]


def _columns(data: bytes, suffix: str, stride: int | None) -> Columns:
    text = data.removeprefix(b"\xef\xbb\xbf")
    if not data:
        raise WorkbenchError("it is empty")
    if suffix in (".pcd", ".ply"):
        if data[:2] in (b"\xff\xfe", b"\xfe\xff"):  # as PowerShell writes text
            text = data.decode("utf-16", "replace").encode()
        if b"\n" not in text:
            text = text.replace(b"\r", b"\n")
    if data.startswith(b"\x93NUMPY") or suffix == ".npy":
        return _npy(data)
    try:
        if re.match(rb"ply\s*\n", text) or suffix == ".ply":
            return _ply(text)
        if re.match(rb"# \.PCD|VERSION |FIELDS ", text) or suffix == ".pcd":
            return _pcd(text)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise WorkbenchError(f"its header is damaged ({one_line(error, 100)})") from None
    if suffix == ".bin" or stride is not None:
        return dict(zip(NAMES, points_bin.table(data, stride).T, strict=False))
    raise WorkbenchError("it is not a PCD, PLY, .npy or .bin file")


def _points(columns: Columns, origin: Sequence[float]) -> tuple[np.ndarray, list[str]]:
    columns = {name.lower(): values for name, values in columns.items()}
    if not {"x", "y", "z"} <= set(columns):
        raise WorkbenchError(f"it needs the fields x, y and z, and has {one_line(', '.join(columns), 100)}")
    intensity = next((columns[name] for name in INTENSITIES if name in columns), np.zeros(len(columns["x"])))
    with np.errstate(all="ignore"):
        exact = np.stack([columns[axis].astype(np.float64) for axis in "xyz"], axis=1) - np.asarray(origin, float)
        places = exact.astype(np.float32)
        finite = np.isfinite(places).all(axis=1)
        strength = np.nan_to_num(intensity[finite].astype(np.float32), nan=0, posinf=0, neginf=0).clip(0)
    if not finite.any():
        raise WorkbenchError(f"it has no finite point among its {len(intensity):,}")

    caveats = []
    moved = np.abs(places[finite] - exact[finite]).max()
    if moved > MOST_MOVED_M:
        centre = tuple(round(value) for value in np.median(exact[finite], axis=0) + origin)
        caveats.append(
            f"its coordinates are so large that float32 moves points by up to {moved:.3g} m: "
            f"shift them to the sensor, as wb.read_points(path, origin={centre}) does"
        )
    scale = _full_scale(strength, intensity.dtype.kind == "f")
    if brighter := int((strength > scale).sum()):
        caveats.append(
            f"its intensity is taken to end at {scale:g}, and {brighter:,} of {len(strength):,} returns, "
            f"up to {strength.max():g}, were clipped to that"
        )
    return np.column_stack([places[finite], np.minimum(strength / np.float32(scale), 1)]), caveats


def _full_scale(strength: np.ndarray, are_floats: bool) -> float:
    """No format says what it is. A few bright returns, as from retroreflectors, must not decide it."""
    lit = strength[strength > 0]
    if not lit.size:
        return 1.0
    has_fractions = (lit != np.rint(lit)).any()
    if are_floats and np.mean(lit <= 1) >= (0.9 if has_fractions else 1):
        return 1.0
    bright = float(np.quantile(lit, 0.99, method="higher"))
    return next((scale for scale in (255.0, 65535.0) if bright <= scale), bright)


def _header(data: bytes, last: bytes) -> tuple[list[list[str]], bytes]:
    """The words of each line up to the one that starts with `last`, and what follows it."""
    end = re.search(rb"^[ \t]*" + last + rb"\b[^\n]*\n", data[: 1 << 20], re.MULTILINE | re.IGNORECASE)
    if not end:
        raise WorkbenchError(f"its header has no whole {last.decode()} line: it is truncated, or of another format")
    lines = data[: end.end()].decode("latin-1").split("\n")
    return [line.split() for line in lines if line.strip()], data[end.end() :]


def _pcd(data: bytes) -> Columns:
    lines, body = _header(data, b"DATA")
    header = {key.upper(): values for key, *values in lines}
    names = header["FIELDS"]
    encoding = header["DATA"][0].lower()
    kinds = zip(names, header["TYPE"], header["SIZE"], header.get("COUNT", ["1"] * len(names)), strict=True)
    fields: Fields = [(name, np.dtype(f"<{kind.lower()}{size}"), int(count)) for name, kind, size, count in kinds]
    rows = int(header["POINTS"][0]) if "POINTS" in header else int(header["WIDTH"][0]) * int(header["HEIGHT"][0])
    if rows < 0 or any(count < 1 or kind.kind not in "fiu" for _, kind, count in fields):
        raise ValueError("a count is not positive, or a type is not F, I or U")
    if encoding == "ascii":  # read as PLY's is: pypcd4 takes only single spaces, and narrows as it reads
        found = _lines(body)
        if len(found) > rows:
            raise WorkbenchError(f"its header promises {rows:,} points, but {len(found):,} lines follow")
        return _ascii(found, fields, rows)
    if encoding == "binary":
        _require_whole(body, fields, rows)
    elif encoding == "binary_compressed":
        fields = _packed_fields(body, fields, rows)
    else:
        raise WorkbenchError(f"DATA {one_line(encoding, 40)} is not ascii, binary or binary_compressed")
    return _decoded(body, fields, rows, encoding)


def _packed_fields(body: bytes, fields: Fields, rows: int) -> Fields:
    """The fields that compressed data hold: PCL leaves its padding out."""
    packed, size = struct.unpack("<II", body[:8].ljust(8, b"\0"))
    if len(body) < 8 + packed:
        raise WorkbenchError(f"it is truncated: its points need {8 + packed:,} bytes, and {len(body):,} are there")
    if size != rows * _width(fields):
        fields = [field for field in fields if field[0] != "_"]
    if size != rows * _width(fields):
        raise WorkbenchError(f"its compressed data are damaged: they do not unpack to {rows:,} points")
    hardware.require_memory(4 * size, "unpacking it")
    return fields


def _decoded(body: bytes, fields: Fields, rows: int, encoding: str) -> Columns:
    """By pypcd4, under a header written afresh, since it takes only the strictest form."""
    import pypcd4

    if not rows:
        return {name: np.empty(0, kind) for name, kind, _ in fields}
    header: dict[str, Sequence[object]] = {
        "FIELDS": [f"field{index}" for index in range(len(fields))],
        "SIZE": [kind.itemsize for _, kind, _ in fields],
        "TYPE": [kind.kind.upper() for _, kind, _ in fields],
        "COUNT": [count for _, _, count in fields],
        "WIDTH": [rows],
        "POINTS": [rows],
        "DATA": [encoding],
    }
    text = "".join(f"{key} {' '.join(map(str, values))}\n" for key, values in header.items())
    try:
        table = pypcd4.PointCloud.from_fileobj(io.BytesIO(text.encode() + body)).pc_data  # type: ignore[arg-type]
    except (RuntimeError, TypeError, ValueError):
        raise WorkbenchError(f"its {encoding} data are damaged: they do not unpack to {rows:,} points") from None
    return {name: table[f"field{index}"] for index, (name, _, count) in enumerate(fields) if count == 1}


def _ply(data: bytes) -> Columns:
    lines, body = _header(data, b"end_header")
    encoding = {key: values for key, *values in lines}["format"][0]
    order = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}[encoding]
    elements: list[tuple[str, int, list[list[str]]]] = []
    for key, *values in lines:
        if key == "element":
            elements.append((values[0], int(values[1]), []))
        elif key == "property":
            elements[-1][2].append(values)
    skipped = 0  # lines or bytes of the elements before the vertices
    for element, rows, properties in elements:
        if rows < 0:
            raise ValueError("a count is negative")
        if element != "vertex" and (encoding == "ascii" or not rows):
            skipped += rows
            continue
        if any(kind == "list" for kind, *_ in properties):
            raise WorkbenchError("it has a list property in or before its vertices: save the vertices alone")
        fields = [(name, np.dtype(PLY_TYPES.get(kind, kind)).newbyteorder(order), 1) for kind, name in properties]  # type: ignore[arg-type]
        if element == "vertex":
            ascii_ = encoding == "ascii"
            return _ascii(_lines(body)[skipped:], fields, rows) if ascii_ else _binary(body[skipped:], fields, rows)
        skipped += rows * _width(fields)
    raise WorkbenchError("it has no vertex element")


def _lines(body: bytes) -> list[bytes]:
    if b"(" in body or b".#" in body:  # NaN and infinity as Windows prints them
        body = re.sub(rb"nan\(\w*\)|1\.#[A-Z]+0*", b"nan", body)
    return [line for line in body.splitlines() if line.strip() and not line.startswith(b"#")]


def _width(fields: Fields) -> int:
    return sum(kind.itemsize * count for _, kind, count in fields)


def _ascii(lines: Sequence[bytes], fields: Fields, rows: int) -> Columns:
    starts = np.cumsum([0, *(count for _, _, count in fields)])
    whole = len(lines) - (0 < len(lines) <= rows and len(lines[-1].split()) < starts[-1])
    if whole < rows:
        raise WorkbenchError(f"it is truncated: its header promises {rows:,} points, and {whole:,} are there")
    try:
        table = np.loadtxt(lines[:rows], ndmin=2) if rows else np.empty((0, starts[-1]))  # type: ignore[arg-type]
    except ValueError as error:
        raise WorkbenchError(f"its points are damaged: {one_line(str(error).split(';')[0], 150)}") from None
    if table.shape[1] != starts[-1]:
        raise WorkbenchError(f"its header promises {starts[-1]} values a point, and its lines have {table.shape[1]}")
    with np.errstate(all="ignore"):  # an integer field stays one, for the intensity's scale
        return {
            name: table[:, start] if kind.kind == "f" or name.lower() in NAMES[:3] else table[:, start].astype(np.int64)
            for (name, kind, _), start in zip(fields, starts, strict=False)
        }


def _require_whole(body: bytes, fields: Fields, rows: int) -> None:
    width = _width(fields)
    if len(body) < rows * width:
        raise WorkbenchError(
            f"it is truncated: {rows:,} points of {width} bytes need {rows * width:,}, and {len(body):,} are there"
        )


def _binary(body: bytes, fields: Fields, rows: int) -> Columns:
    _require_whole(body, fields, rows)
    table = np.frombuffer(body, [(f"field{index}", kind) for index, (_, kind, _) in enumerate(fields)], rows)
    return {name: table[f"field{index}"] for index, (name, _, _) in enumerate(fields)}


def _npy(data: bytes) -> Columns:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # the header is parsed as Python, and can fail in many ways
        raise WorkbenchError(f"it is truncated, or no plain .npy file: {files.numpy_failure(error)}") from None
    if array.dtype.names:
        numeric = [name for name in array.dtype.names if array.dtype[name].kind in "fiu"]
        return {name: array[name].ravel() for name in numeric}
    if array.ndim < 2 or not 3 <= array.shape[-1] <= MAX_COLUMNS or array.dtype.kind not in "fiu":
        raise WorkbenchError(f"it holds {array.dtype} {list(array.shape)}, not numbers as [points, 3 to {MAX_COLUMNS}]")
    return dict(zip(NAMES, array.reshape(-1, array.shape[-1]).T, strict=False))


def extent(points: np.ndarray) -> str:
    spans = zip("xyz", points.min(axis=0), points.max(axis=0), strict=False)
    return ", ".join(f"{axis} {low:,.2f} to {high:,.2f}" for axis, low, high in spans) + " m"
