import re
import struct

import lzf
import numpy as np
import pypcd4
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.models.ptv3 import street

SAMPLES = {
    "nebula_vls128.pcd": 208_680,
    "ndt_omp_251370668.pcd": 69_088,
    "nebula_xt32m.pcd": 13_574,
    "pcl_room_scan1.pcd": 112_586,
    "pcl_lamppost.pcd": 1_771,
}
CLOUD = np.array([[1.5, -2, 0.25, 0], [-30, 4, 1, 51], [np.nan, np.nan, np.nan, 0], [7, 8, -1, 255]], np.float32)
EXPECTED = CLOUD[[0, 1, 3]] / np.array([1, 1, 1, 255], np.float32)


@pytest.fixture(scope="module")
def scan():
    return street.scan()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clouds")


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return wb.read_points(folder / name, **options)


def pcd(folder, encoding):
    """Written by pypcd4, with fields of other types around ours."""
    columns = [np.arange(4), *CLOUD.T, np.arange(4) * 1e9]
    names, types = ("ring", "x", "y", "z", "intensity", "t"), (np.uint16, *[np.float32] * 3, np.uint8, np.float64)
    cloud = pypcd4.PointCloud.from_points([np.repeat(column, 50) for column in columns], names, types)
    cloud.save(folder / "made.pcd", pypcd4.Encoding(encoding))
    return (folder / "made.pcd").read_bytes()


def ply(encoding):
    header = f"ply\nformat {encoding} 1.0\ncomment a scan\nelement camera 1\nproperty short id\nelement vertex 4\n"
    header += "property double x\nproperty float32 y\nproperty float z\nproperty uchar scalar_Intensity\n"
    header += "element face 0\nproperty list uchar int vertex_indices\nend_header\n"
    if encoding == "ascii":
        return (header + "9\n" + "".join(f"{x} {y} {z} {i:.0f}\n" for x, y, z, i in CLOUD)).encode()
    order = ">" if "big" in encoding else "<"
    points = b"".join(struct.pack(order + "dffB", x, y, z, int(i)) for x, y, z, i in CLOUD)
    return header.encode() + struct.pack(order + "h", 9) + points


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("nan nan nan", "-nan(ind) 1.#QNAN0 -1.#IND00"),
    ],
)
def test_text_as_other_systems_write_it(folder, save):
    np.testing.assert_array_equal(read(folder, "a.ply", save(ply("ascii").decode())), EXPECTED)


@pytest.mark.parametrize("kind", ["text", "<f8", ">f4"])
def test_a_stride_does_not_turn_other_data_into_points(folder, scan, kind):
    content = "1.5 2.25 0.5 10\n-3.5 4.7 1.5 20\n" * 9 if kind == "text" else scan[:999].astype(kind).tobytes()
    with pytest.raises(wb.WorkbenchError, match="it is text" if kind == "text" else "no sense as little-endian"):
        read(folder, "a.bin", content, stride=4)


def nuscenes(points):
    return np.column_stack([points[:, :3], np.rint(points[:, 3] * 255), np.arange(len(points)) % 32]).astype("<f4")


@pytest.mark.parametrize("name", SAMPLES)
def test_real_files_agree_with_pypcd4_and_survive_as_bin(shared, folder, name):
    path = shared / "samples/lidar" / name
    points, theirs = wb.read_points(path), pypcd4.PointCloud.from_path(path)
    assert (points.shape, points.dtype) == ((SAMPLES[name], 4), np.float32)
    np.testing.assert_array_equal(points[:, :3], theirs.numpy(("x", "y", "z")))
    np.testing.assert_allclose(points[:, 3], theirs.pc_data["intensity"] / 255 if "ndt" in name else 0, atol=1e-7)

    points = points[: len(points) // 20 * 20]  # so that the size fits both strides
    np.testing.assert_array_equal(read(folder, "kitti.bin", points.tobytes()), points)
    np.testing.assert_allclose(read(folder, "nu.pcd.bin", nuscenes(points).tobytes()), points, atol=1e-7)
    with pytest.raises(wb.WorkbenchError, match=r"cut\.pcd: it is truncated"):
        read(folder, "cut.pcd", path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_with_extra_fields_and_nan(folder, encoding):
    np.testing.assert_array_equal(read(folder, "a.pcd", pcd(folder, encoding)), np.repeat(EXPECTED, 50, axis=0))


def test_organised_ascii_pcd_as_an_editor_saves_it(folder):
    header = "\ufeffVERSION .5\nFIELDS X Y Z Intensity\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 2\nHEIGHT 2\nDATA ascii\n"
    text = header + "".join(f"{x}\t{y}  {z} {i} \n" for x, y, z, i in CLOUD) + "\n"
    np.testing.assert_array_equal(read(folder, "A.PCD", text.replace("\n", "\r\n")), EXPECTED)


def test_pcd_with_padding_and_array_fields(folder):
    header = b"FIELDS x y z _ h intensity _\nSIZE 4 4 4 1 4 4 1\nTYPE F F F U F F U\nCOUNT 1 1 1 4 2 1 8\nPOINTS 4\n"
    body = b"".join(struct.pack("<3f4x3f8x", x, y, z, 9, 9, i) for x, y, z, i in CLOUD)
    np.testing.assert_array_equal(read(folder, "a.pcd", header + b"DATA binary\n" + body), EXPECTED)
    plain = CLOUD.T[:3].tobytes() + bytes(32) + CLOUD[:, 3].tobytes()
    packed = lzf.compress(plain, 200)
    body = b"DATA binary_compressed\n" + struct.pack("<II", len(packed), len(plain)) + packed
    np.testing.assert_array_equal(read(folder, "a.pcd", header + body), EXPECTED)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply(folder, encoding):
    np.testing.assert_array_equal(read(folder, "a.ply", ply(encoding)), EXPECTED)
    with pytest.raises(wb.WorkbenchError, match=r"a\.ply: it is truncated"):
        read(folder, "a.ply", ply(encoding)[:-6])


def test_npy_plain_organised_and_structured(folder):
    structured = np.rec.fromarrays(CLOUD.T, names="x,y,z,reflectivity")
    for array in (CLOUD.astype(float), np.asfortranarray(CLOUD), CLOUD.reshape(2, 2, 4), structured):
        np.save(folder / "a.npy", array)
        np.testing.assert_array_equal(wb.read_points(str(folder / "a.npy")), EXPECTED)
    for array, cause in ((np.zeros((4, 900)), r"\[4, 900\]"), (np.array([{}]), "pickled"), (CLOUD[2:3], "no finite")):
        np.save(folder / "a.npy", array)
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.read_points(folder / "a.npy")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [([0, 0.5], [0, 0.5]), ([-1, 51], [0, 0.2]), ([np.nan, 13107], [0, 0.2]), ([1e6, 4e6], [0.25, 1])],
)
def test_intensity_is_brought_into_range(folder, stored, expected):
    np.save(folder / "a.npy", np.column_stack([np.ones((2, 3)), stored]))
    np.testing.assert_allclose(wb.read_points(folder / "a.npy")[:, 3], expected)


@given(start=st.integers(0, 40_000), count=st.integers(1, 400), stride=st.sampled_from([4, 5]))
def test_a_bin_is_read_rightly_or_asks_for_stride(folder, scan, start, count, stride):
    points = scan[start : start + count]
    try:
        found = read(folder, "a.bin", (points if stride == 4 else nuscenes(points)).tobytes())
    except wb.WorkbenchError as error:
        assert count < 20 and "give stride" in str(error)
    else:
        np.testing.assert_array_equal(found[:, :3], points[:, :3])


def test_an_ambiguous_bin_asks_for_stride(folder):
    data = np.random.default_rng(0).random(2000, np.float32).tobytes()
    with pytest.raises(wb.WorkbenchError, match=r"a\.bin.*give stride=4"):
        read(folder, "a.bin", data)
    assert [len(read(folder, "a.bin", data, stride=n)) for n in (4, 5)] == [500, 400]


def test_a_bin_of_another_layout_is_not_guessed_at(folder, scan):
    with pytest.raises(wb.WorkbenchError, match="every 3 floats"):
        read(folder, "a.bin", scan[:2000, :3].tobytes())


def test_a_truncated_bin_is_not_mistaken_for_the_other_layout(folder, scan):
    with pytest.raises(wb.WorkbenchError, match=r"a\.bin: it is truncated: its 19,984 bytes .* stride=5"):
        read(folder, "a.bin", nuscenes(scan[:1000]).tobytes()[:-16])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.bin", "", "it is empty"),
        ("a.las", "LASF", "it is not a PCD"),
        ("a.pcd", "FIELDS a\nSIZE 4\nTYPE F\nPOINTS 1\nDATA ascii\n1\n", "it needs the fields x, y and z, and has a"),
        ("a.pcd", "FIELDS x\nSIZE 4\nTYPE F\nPOINTS 99999999999\nDATA binary\n", "it is truncated"),
        ("a.pcd", "FIELDS x\nSIZE 4\nTYPE F\nPOINTS 1\nDATA ascii\n1,5\n", "its points are damaged"),
    ],
)
def test_bad_files_are_named(folder, name, content, cause):
    with pytest.raises(wb.WorkbenchError, match=re.escape(f"{name}: {cause}")):
        read(folder, name, content)


@given(st.sampled_from(["ascii", "binary", "binary_compressed", "binary_big_endian"]), st.data())
def test_damage_gives_points_or_one_line(folder, encoding, data):
    content = bytearray(ply(encoding) if "endian" in encoding else pcd(folder, encoding))
    content[data.draw(st.integers(0, 280))] = data.draw(st.integers(0, 255))
    try:
        points = read(folder, "a.ply" if "endian" in encoding else "a.pcd", content)
    except wb.WorkbenchError as error:
        assert "\n" not in str(error)
    else:
        assert np.isfinite(points).all()


def test_a_git_lfs_pointer_is_named(folder):
    with pytest.raises(wb.WorkbenchError, match=r"a\.pcd is a Git LFS pointer"):
        read(folder, "a.pcd", "version https://git-lfs.github.com/spec/v1")


@pytest.mark.parametrize(("scale", "brightest", "count"), [(1, 1.04, 1), (1, 40_000, 100), (255, 300, 1)])
def test_a_few_bright_returns_dim_no_others(folder, scan, scale, brightest, count):
    cloud = scan[:4000].copy()
    cloud[:, 3] = np.linspace(0, scale, 4000)
    cloud[:count, 3] = brightest
    with pytest.warns(UserWarning, match=f"{count} of 4,000 returns"):
        found = read(folder, "a.bin", cloud.tobytes(), stride=4)[:, 3]
    np.testing.assert_allclose(found, np.minimum(cloud[:, 3] / scale, 1), rtol=1e-6)


@pytest.mark.parametrize("form", ["npy", "ascii", "binary"])
def test_map_coordinates_do_not_move_in_silence(folder, form):
    origin = (500_000, 5_400_000, 300)
    near = np.random.default_rng(0).uniform(-40, 40, (50, 3))
    path = folder / ("map.npy" if form == "npy" else "map.pcd")
    if form == "npy":
        np.save(path, near + origin)
    else:
        pypcd4.PointCloud.from_points(near + origin, tuple("xyz"), [np.float64] * 3).save(path, pypcd4.Encoding(form))
    with pytest.warns(UserWarning, match=r"moves points by up to 0\.2\d* m.*origin=\("):
        wb.read_points(path)
    np.testing.assert_allclose(wb.read_points(path, origin=origin)[:, :3], near, atol=1e-5)


@pytest.mark.parametrize("stride", [None, 4])
@pytest.mark.parametrize("count", [4096, 4099])
@pytest.mark.parametrize(
    "rest", ["f4 u2", "u1", "f4 u4 u2 u1 u2 u4", "u1 u1 u2", "f4 u2 f8", "u1 u1 u2 f4 f4 f4 u4", "f4 u4 u4 f8 f8 u4"]
)
def test_a_whole_bin_of_mixed_fields_is_called_that(folder, scan, rest, count, stride):
    cloud = np.zeros(count, ",".join(["f4"] * 3 + rest.split()))
    for index, name in enumerate(cloud.dtype.names):
        cloud[name] = scan[:count, index] if index < 3 else np.random.default_rng(index).uniform(0, 200, count)
    with pytest.raises(wb.WorkbenchError, match="mixed") as refusal:
        read(folder, "a.bin", cloud.tobytes(), stride=stride)
    assert "truncated" not in str(refusal.value)
