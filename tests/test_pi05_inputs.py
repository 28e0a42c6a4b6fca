import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from workbench import WorkbenchError
from workbench.models.pi05 import inputs

FRAMES = inputs.synthetic(11, 3, 28)


def bundle(path, views=3, **changes):
    keys = {key.format(i): FRAMES[i, v] for i in range(8) for v, key in enumerate(inputs.BUNDLE_KEYS[:views])}
    np.savez(path, **{k: v for k, v in ({"n": 8} | keys | changes).items() if v is not None})
    return path


def test_bundles_alone_and_in_a_folder(tmp_path):
    for views in (1, 3):
        path = bundle(tmp_path / f"libero_obs_{views}v_n8.npz", views)
        assert np.array_equal(inputs.read_observations(path, views, 28), FRAMES[:8, :views])
    assert np.array_equal(inputs.read_observations(tmp_path, 2, 28, limit=2), FRAMES[[0, 7], :2])


def test_a_real_observation(shared):
    path = shared / "samples/libero_spatial_observation.npz"
    assert np.array_equal(inputs.read_observations(path, 2, 224)[0, 1], np.load(path)["wrist_image"])
    assert inputs.stored_prompt(path).startswith("pick up")
    with pytest.raises(WorkbenchError, match=r"observation\.npz has no wrist_image_right, which 3 views need"):
        inputs.read_observations(path, 3, 224)


@pytest.mark.parametrize("pattern", ["{camera}_{i}.png", "{camera}/{i}.PNG", "frame{n}.png"])
def test_folders_of_images(tmp_path, pattern):
    for i, frame in enumerate(FRAMES):
        for view, camera in enumerate(("img", "wrist")):
            path = tmp_path / pattern.format(camera=camera, i=i, n=2 * i + view)
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(frame[view]).save(path)
    assert np.array_equal(inputs.read_observations(tmp_path, 2, 28), FRAMES[:, :2])


@given(st.integers(1, 90), st.integers(1, 90))
def test_resizing_keeps_the_aspect_and_centres_on_black(height, width):
    lit = inputs.resize_with_padding(np.full((height, width, 3), 200, np.uint8), 28)[..., 0] == 200
    for along, n in ((lit.any(1), height), (lit.any(0), width)):
        assert abs(along.sum() - 28 * n / max(height, width)) <= 1
        assert abs(along.argmax() - along[::-1].argmax()) <= 1


@pytest.mark.parametrize("image", [FRAMES[0, 0].astype(float), (FRAMES[0, 0] / 127.5 - 1).astype(np.float16)])
def test_float_images(image):
    assert np.array_equal(inputs.pixels(image, 28, "x"), FRAMES[0, 0])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (None, "has no"),
        (FRAMES[0, 0].T, r"shape \[3, 28, 28\]"),
        (FRAMES[0, 0] * 4.0, "ranges from"),
        (FRAMES[0, 0] / 255, "0 to 1 or -1 to 1"),
        (FRAMES[0, 0] * np.nan, "nan"),
        (np.array([{}]), "pickled"),
    ],
)
def test_bad_observations_name_the_file_and_the_key(tmp_path, value, words):
    with pytest.raises(WorkbenchError, match=words) as error:
        inputs.read_observations(bundle(tmp_path / "mine.npz", wrist_3=value), 2, 28)
    assert "mine.npz" in str(error.value) and "wrist_3" in str(error.value)


def test_text_is_cleaned_and_ends_in_a_newline(tmp_path):
    import sentencepiece

    path = tmp_path / "tokenizer.model"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["pick up the block"]),
            model_writer=file,
            model_type="char",
            user_defined_symbols=["\n"],
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            minloglevel=2,
        )
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    assert [model.id_to_piece(i) for i in inputs.tokenize(" pick_up\n", path)] == ["<s>", *"pick▁up\n"]
    path.write_text("not a model")
    with pytest.raises(WorkbenchError, match="not a SentencePiece model"):
        inputs.tokenize("pick", path)
