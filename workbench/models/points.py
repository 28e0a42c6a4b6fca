"""Point clouds as people have them: PCD, PLY, .npy, and the headerless .bin of KITTI and nuScenes."""

import io
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workbench import hardware
from workbench.errors import WorkbenchError, one_line

Columns = dict[str, np.ndarray]
Fields = Sequence[tuple[str, np.dtype, int]]  # name, type, values a point

NAMES = ("x", "y", "z", "intensity")
INTENSITIES = ("intensity", "scalar_intensity", "i", "reflectivity", "reflectance", "remission")
MAX_COLUMNS = 32
PLY_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}


def read_points(path: str | os.PathLike[str], stride: int | None = None) -> np.ndarray:
    """Every finite point, in file order, as float32 [N, 4]: x, y, z and an intensity in 0..1 (0 where absent).

    `stride` is the number of floats a point in a headerless file. It is needed only where the data cannot tell.
    """
    path = Path(path).expanduser()
    try:
        hardware.require_memory(4 * path.stat().st_size, "reading it")
        return _points(_columns(path.read_bytes(), path.suffix.lower(), stride))
    except OSError as error:
        raise WorkbenchError(f"cannot read {path}: {error.strerror}") from None
    except WorkbenchError as error:
        raise WorkbenchError(f"cannot read {path}: {error}") from None


def _columns(data: bytes, suffix: str, stride: int | None) -> Columns:
    text = data.removeprefix(b"\xef\xbb\xbf")
    if not data:
        raise WorkbenchError("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise WorkbenchError("it is a Git LFS pointer: run git lfs pull")
    if suffix in (".pcd", ".ply"):
        if data[:2] in (b"\xff\xfe", b"\xfe\xff"):  # as PowerShell writes text
            text = data.decode("utf-16", "replace").encode()
        text = text if b"\n" in text else text.replace(b"\r", b"\n")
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
        return _headerless(data, stride)
    raise WorkbenchError("it is not a PCD, PLY, .npy or .bin file")


def _points(columns: Columns) -> np.ndarray:
    columns = {name.lower(): values for name, values in columns.items()}
    if not {"x", "y", "z"} <= set(columns):
        raise WorkbenchError(f"it needs the fields x, y and z, and has {one_line(', '.join(columns), 100)}")
    intensity = next((columns[name] for name in INTENSITIES if name in columns), np.zeros(len(columns["x"])))
    with np.errstate(all="ignore"):
        points = np.stack([values.astype(np.float32) for values in (*map(columns.get, "xyz"), intensity)], axis=1)  # type: ignore[union-attr]
    points = points[np.isfinite(points[:, :3]).all(axis=1)]
    if not len(points):
        raise WorkbenchError(f"it has no finite point among its {len(intensity):,}")
    strength = np.nan_to_num(points[:, 3], nan=0, posinf=0, neginf=0).clip(0)
    # No format says what full scale is: take the first usual one that holds every value.
    scales = (1, 255, 65535) if intensity.dtype.kind == "f" else (255, 65535)
    points[:, 3] = strength / np.float32(next((scale for scale in scales if strength.max() <= scale), strength.max()))
    return points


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
    names, encoding = header["FIELDS"], header["DATA"][0].lower()
    kinds = zip(names, header["TYPE"], header["SIZE"], header.get("COUNT", ["1"] * len(names)), strict=True)
    fields = [(name, np.dtype(f"<{kind.lower()}{size}"), int(count)) for name, kind, size, count in kinds]
    rows = int(header["POINTS"][0]) if "POINTS" in header else int(header["WIDTH"][0]) * int(header["HEIGHT"][0])
    if rows < 0 or any(count < 1 or kind.kind not in "fiu" for _, kind, count in fields):
        raise ValueError("a count is not positive, or a type is not F, I or U")
    if encoding == "ascii":
        found = _lines(body)
        if len(found) > rows:
            raise WorkbenchError(f"its header promises {rows:,} points, but {len(found):,} lines follow")
        return _ascii(found, fields, rows)
    if encoding == "binary":
        return _binary(body, fields, rows)
    if encoding == "binary_compressed":
        return _compressed(body, fields, rows)
    raise WorkbenchError(f"DATA {one_line(encoding, 40)} is not ascii, binary or binary_compressed")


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


def _binary(body: bytes, fields: Fields, rows: int) -> Columns:
    width, offset, columns = _width(fields), 0, {}
    if len(body) < rows * width:
        raise WorkbenchError(
            f"it is truncated: {rows:,} points of {width} bytes need {rows * width:,}, and {len(body):,} are there"
        )
    for name, kind, count in fields:
        columns[name] = np.ndarray(rows, kind, body, offset, (width,)) if rows else np.empty(0, kind)
        offset += kind.itemsize * count
    return columns


def _compressed(body: bytes, fields: Fields, rows: int) -> Columns:
    """LZF over the fields one after another."""
    import lzf

    packed, size = struct.unpack("<II", body[:8].ljust(8, b"\0"))
    if len(body) < 8 + packed:
        raise WorkbenchError(f"it is truncated: its points need {8 + packed:,} bytes, and {len(body):,} are there")
    if size != rows * _width(fields):
        fields = [field for field in fields if field[0] != "_"]  # PCL leaves padding out
    hardware.require_memory(4 * size, "unpacking it")
    try:
        data = lzf.decompress(body[8 : 8 + packed], size) if size else b""
    except ValueError:
        data = None
    if data is None or len(data) != rows * _width(fields):
        raise WorkbenchError(f"its compressed data are damaged: they do not unpack to {rows:,} points")
    offset, columns = 0, {}
    for name, kind, count in fields:
        columns[name] = np.frombuffer(data, kind, rows * count, offset)[::count]
        offset += rows * count * kind.itemsize
    return columns


def _npy(data: bytes) -> Columns:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # the header is parsed as Python, and can fail in many ways
        if "allow_pickle" in str(error):
            raise WorkbenchError("it holds pickled objects: save a plain array") from None
        raise WorkbenchError(f"it is truncated, or no .npy file ({one_line(error, 150)})") from None
    if array.dtype.names:
        numeric = [name for name in array.dtype.names if array.dtype[name].kind in "fiu"]
        return {name: array[name].ravel() for name in numeric}
    if array.ndim < 2 or not 3 <= array.shape[-1] <= MAX_COLUMNS or array.dtype.kind not in "fiu":
        raise WorkbenchError(f"it holds {array.dtype} {list(array.shape)}, not numbers as [points, 3 to {MAX_COLUMNS}]")
    return dict(zip(NAMES, array.reshape(-1, array.shape[-1]).T, strict=False))


def _headerless(data: bytes, stride: int | None) -> Columns:
    if stride is not None and (not isinstance(stride, int | np.integer) or stride < 3):
        raise WorkbenchError(f"stride={stride!r} is not a whole number of floats a point, 3 or more")
    if re.fullmatch(rb"[ -~\s]{16,}", data[:4096]):
        raise WorkbenchError("it is text, not float32: give it a PCD header, or save it as .npy")
    values = np.frombuffer(data, "<f4", len(data) // 4)
    stride = stride or _stride(values, len(data))
    if len(data) % (4 * stride):
        raise WorkbenchError(
            f"it is truncated: its {len(data):,} bytes are not a whole number of points at stride={stride} "
            f"({4 * stride} bytes each)"
        )
    table = values.reshape(-1, stride)
    with np.errstate(all="ignore"):
        sizes = np.abs(table[:, :3])
        if np.mean(((sizes > 0) & (sizes < 1e-25)) | ((sizes > 1e9) & (sizes < 3e38))) > 0.01:
            raise WorkbenchError("its values make no sense as little-endian float32: is it float64?")
    return dict(zip(NAMES, table.T, strict=False))


def _stride(values: np.ndarray, size: int) -> int:
    """At the right stride each column has its own distribution; at a wrong one all are the same mixture."""
    from scipy.stats import rankdata

    with np.errstate(all="ignore"):
        sample = np.nan_to_num(values[: 1 << 18].astype(np.float64))
    contrast = dict.fromkeys(range(3, 9), 0.0)  # Kruskal and Wallis's H, of the values and of their sizes
    for ranks in (rankdata(sample), rankdata(np.abs(sample))) if len(sample) >= 8 and np.ptp(sample) else ():
        ranks = (ranks - ranks.mean()) / (ranks.std() or 1)
        for n in contrast:
            contrast[n] += sum(ranks[i::n].sum() ** 2 / len(ranks[i::n]) for i in range(n))

    def plausible(n: int) -> bool:
        return len(sample) >= n and sample[3::n].min() >= 0 and sample[3::n].max() <= 65535

    if max(contrast.values()) > 50:  # chance gives about 10
        best = next(n for n, value in contrast.items() if value > 0.7 * max(contrast.values()))
        if best == 5 or (best == 4 and (plausible(4) or contrast[4] > contrast[6])):
            return best
        advice = "give stride" + ", or if it is float64 save it as float32" * (best % 2 == 0)
        raise WorkbenchError(f"its values repeat every {best} floats, like neither KITTI nor nuScenes: {advice}")
    fitting = [n for n in (4, 5) if size % (4 * n) == 0]
    if not fitting:
        raise WorkbenchError(f"it is truncated: its {size:,} bytes are no whole number of points at stride 4 or 5")
    if len(fitting := [n for n in fitting if plausible(n)]) == 1:
        return fitting[0]
    raise WorkbenchError(
        f"its {size:,} bytes do not tell 4 floats a point from 5: give stride=4 (KITTI) or stride=5 (nuScenes)"
    )


def extent(points: np.ndarray) -> str:
    spans = zip("xyz", points.min(axis=0), points.max(axis=0), strict=False)
    return ", ".join(f"{axis} {low:,.2f} to {high:,.2f}" for axis, low, high in spans) + " m"
