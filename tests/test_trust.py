"""No code runs from a model file unasked. Each file here would make the file `ran` if its code did."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

from convcheck.errors import UsageError
from convcheck.plugins import LoadOptions
from convcheck.sources.identify import identify
from convcheck.sources.loaded import LoadedSource

TOUCH = "open('ran', 'w').close()"


class Payload:
    def __reduce__(self):
        return exec, (TOUCH,)


def load(path, **options):
    return LoadedSource(identify(path, LoadOptions(**options)))


def assert_refused(path, words, **options):
    with pytest.raises(UsageError, match="--trust-code") as refusal:
        load(path, **options)
    assert words in str(refusal.value)
    assert not Path("ran").exists()


def saved_bytes(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_with_code(zipped):
    model = nn.Linear(2, 2)
    model.extra = Payload()
    torch.save(model, "m.pt", _use_new_zipfile_serialization=zipped)
    assert_refused("m.pt", "builtins.exec")
    load("m.pt", trust_code=True)
    assert Path("ran").exists()


def test_a_newer_pickle_protocol_is_no_way_around():
    torch.save({"model": nn.Linear(2, 2), "extra": Payload()}, "m.pt", pickle_protocol=4)
    assert_refused("m.pt", "protocol")


def test_a_weights_file_with_code():
    torch.save({"weight": torch.ones(1), "extra": Payload()}, "w.pt")
    assert_refused("torchvision:squeezenet1_1", "builtins.exec", weights=Path("w.pt"))


def test_a_users_class_is_named_and_its_module_is_not_imported_until_trusted(cli, tmp_path, monkeypatch):
    Path("own_layers.py").write_text(f"import torch\n{TOUCH}\nclass Net(torch.nn.Linear): pass\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        torch.save(__import__("own_layers").Net(3, 2), "m.pt")
    Path("ran").unlink()
    cli("compare", "m.pt").assert_refused("own_layers.Net", "--trust-code")
    assert not Path("ran").exists()
    assert cli("compare", "m.pt", "--trust-code", "--backends", "onnxruntime", "--atol", 1e-5).status == 0
    Path("own_layers.py").unlink()
    cli("compare", "m.pt", "--trust-code").assert_refused("own_layers", "file.py:function")


@pytest.mark.parametrize(
    "make",
    [
        torchvision.models.mobilenet_v3_small,
        lambda: torchvision.models.VisionTransformer(32, 8, 1, 2, 8, 16),
        lambda: torchvision.models.SwinTransformer([4, 4], 8, [2], [1], [2, 2]),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"),
        lambda: nn.LSTM(3, 4, bidirectional=True),
    ],
)
def test_the_frameworks_own_layers_need_no_trust(make):
    torch.save(make(), "m.pt")
    assert load("m.pt").describe().kind == "pickled torch module"


class Dynamic(nn.Linear):
    def forward(self, x, y):
        return {"sum": super().forward(x + y).reshape(2 * x.shape[0])}


def tampered_program(change):
    shapes = [{0: torch.export.Dim.AUTO}] * 2
    torch.export.save(
        torch.export.export(Dynamic(3, 2), (torch.ones(4, 3), torch.ones(4, 3)), dynamic_shapes=shapes), "m.pt2"
    )
    with zipfile.ZipFile("m.pt2") as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(f"m/{name}", data)
    return "m.pt2"


def in_json(member, edit):
    def change(members):
        edit(document := json.loads(members[member]))
        members[member] = json.dumps(document).encode()

    return change


def in_graph(old, new):
    def change(members):
        assert old.encode() in members["models/model.json"]
        members["models/model.json"] = members["models/model.json"].replace(old.encode(), new.encode())

    return change


def pickled_weight(members):
    in_json("data/weights/model_weights_config.json", lambda d: d["config"]["weight"].update(use_pickle=True))(members)
    members["data/weights/weight_0"] = members["data/weights/weight_1"] = saved_bytes(Payload())


def opaque_constant(members):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    in_json("data/constants/model_constants_config.json", lambda d: d["config"].update(thing=entry))(members)
    members["data/constants/opaque_obj_0"] = pickle.dumps(Payload())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda members: members.update({"data/sample_inputs/model.pt": saved_bytes((Payload(),))}), "exec"),
        (pickled_weight, "exec"),
        (opaque_constant, "thing"),
        (lambda members: members.update({"data/aotinductor/model/model.so": b""}), "model.so"),
        (in_json("models/model.json", lambda d: d["guards_code"].append(f"not {TOUCH}")), "guards_code"),
        (in_graph('"expr_str": "Symbol(', f'"expr_str": "{TOUCH} or Symbol('), "expr_str"),
        (in_graph("torch.ops.aten.add.Tensor", "torch.os.system"), "torch.os.system"),
    ],
)
def test_an_exported_program_with_code(change, words):
    assert_refused(tampered_program(change), words)


def test_an_untouched_exported_program_needs_no_trust():
    assert load(tampered_program(lambda members: None)).describe().kind == "exported program"


class Saves(nn.Module):
    def forward(self, x):
        torch.save(x, "ran")
        return x


def test_torchscript_that_writes_files():
    torch.jit.script(Saves()).save("m.pt")
    assert_refused("m.pt", "torch.save")
