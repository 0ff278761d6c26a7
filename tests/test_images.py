"""Folders of images, and label files."""

from pathlib import Path

import numpy as np
import pytest
import torchvision
from PIL import Image
from torchvision import transforms

import convcheck
from convcheck.config import Images
from convcheck.data.labels import read_labels
from convcheck.data.preprocessing import plan_preprocessing
from convcheck.tensors import TensorSpec
from support import graphs

POOL = "(float[1, 3, 16, 16] x) => (float[1, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
NAMES = ["a b.jpg", "c.JPEG", "sub/d.png"]


def picture(path, colour=(200, 20, 20), size=(31, 23), mode="RGB", **options):
    noise = np.random.default_rng(len(str(path))).integers(0, 40, (*size[::-1], 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + colour).astype(np.uint8)).convert(mode).save(path, **options)
    return Path(path)


def prepared(path, shape=(1, 3, 16, 16), dtype="float32", **options):
    return plan_preprocessing(Images(**options), TensorSpec("x", shape, dtype)).apply(path)


@pytest.mark.parametrize("size", [(300, 451), (500, 333), (100, 90)])
def test_the_imagenet_preset_is_torchvisions(size):
    path = picture("a.png", size=size)
    wanted = torchvision.models.ResNet18_Weights.DEFAULT.transforms()(Image.open(path))
    np.testing.assert_allclose(prepared(path, (1, 3, 224, 224), preset="imagenet"), wanted, atol=1e-6)


def test_explicit_steps():
    path = picture("a.png")
    steps = [transforms.Resize((20, 24)), transforms.CenterCrop(16), transforms.ToTensor()]
    bgr = transforms.Compose(steps)(Image.open(path)).numpy()[::-1].transpose(1, 2, 0)
    got = prepared(path, (1, 16, 16, 3), resize="20x24", crop=16, mean="0.1,0.2,0.3", std=0.5, channels="bgr")
    np.testing.assert_allclose(got, (bgr - [0.1, 0.2, 0.3]) / 0.5, atol=1e-6)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.png", "P"), ("a.JPEG", "CMYK"), ("a.png", "L")])
def test_every_colour_mode_gives_its_colour(name, mode):
    means = prepared(picture(name, mode=mode), preset="raw").mean((1, 2))
    np.testing.assert_allclose(means, [93] * 3 if mode == "L" else [220, 40, 40], atol=4)


def test_exif_rotation_is_applied():
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 255, (16, 24, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save("upright.png")
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    assert np.array_equal(prepared(Path("turned.png")), prepared(Path("upright.png")))


def test_a_folder_for_each_class_with_strays(cli):
    for number, name in enumerate(("a_red", "b_green", "c_blue")):
        picture(f"val/{name}/one.JPEG", 200 * np.eye(3, dtype=int)[number])
    picture("val/c_blue/mistake.png")
    for stray in ("val/a_red/Thumbs.db", "val/a_red/._one.JPEG"):
        Path(stray).write_text("no image")
    model = graphs.saved(graphs.model(POOL), "m.onnx")
    outcome = cli("compare", model, "--data", "val", "--backends", "onnxruntime", "--preprocess", "unit")
    assert outcome.status == 0, outcome
    assert outcome.checks["onnxruntime"]["metrics"]["top1"] == 0.75
    assert "skipped 2 files that are not images" in outcome.out


def test_a_flat_folder_with_a_label_file_and_a_broken_image(cli):
    picture("val/a.png"), picture("val/b.png", (0, 0, 200))
    Path("truth.csv").write_text("file,label\nb.png,2\na.png,0\n")
    command = ("compare", graphs.saved(graphs.model(POOL), "m.onnx"), "--data", "val", "--labels", "truth.csv")
    assert cli(*command, "--backends", "onnxruntime").report["reference_metrics"]["top1"] == 1
    Path("val/b.png").write_bytes(Path("val/b.png").read_bytes()[:60])
    broken = cli(*command, "--backends", "onnxruntime")
    assert broken.status == 2
    assert "val/b.png, image 1 of the folder" in broken.err


@pytest.mark.parametrize(
    "saved",
    [
        b"a b.jpg 2\nc.JPEG 0\nsub/d.png 11",
        b"\xef\xbb\xbfc.JPEG 0\r\n\r\na b.jpg 2\r\nsub\\d.png 11\r\n\r\n",
        b"a b.jpg\t2\nc.JPEG\t0\nd.png\t11\n",
        b"Validation set;\n;\nfile;label\na b.jpg;2\nc.JPEG;0\nsub/d.png;11\n;\n",
        b'id,label,image\n1,2,"a b.jpg"\n2,0,c.JPEG\n3,1.10e+01,sub/d.png\n',
        "name,class\na b,2\nc,0\nd,11\n".encode("utf-16"),
    ],
)
def test_a_label_file_reads_the_same_however_it_was_saved(saved):
    Path("labels.txt").write_bytes(saved)
    assert read_labels(Path("labels.txt"), NAMES) == ([2, 0, 11], [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a b.jpg 2\nc.JPEG\nd.png 1\n", "line 2"),
        ("a b.jpg 2\nc.JPEG 0\ne.png 1\n", "no label for 1 image: sub/d.png. Its line 3 names no image"),
        ("a b.jpg 2\nc.JPEG 0\nd.png 1\nc.JPEG 1\n", "line 4: c.JPEG has another label on line 2"),
        ("a b.jpg 2\nc.JPEG -1\nd.png 1\n", "line 2: the label '-1'"),
        ("a b.jpg 2\nd.png 1\n", "no label for 1 image: c.JPEG"),
    ],
)
def test_a_bad_label_file_is_refused_by_line(text, words):
    Path("labels.txt").write_text(text)
    with pytest.raises(convcheck.UsageError, match=words):
        read_labels(Path("labels.txt"), NAMES)
