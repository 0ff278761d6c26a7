"""The model as TVMScript. `load()` gives it with its weights bound. Written by convcheck."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (NumPy learns bfloat16 from it)
import tvm
from safetensors.numpy import load_file
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((2, 6), dtype="float32"), scale: R.Tensor((8,), dtype="float32")) -> R.Tuple(
        R.Tensor((2, 3), dtype="float32"), R.Tensor((2, 8), dtype="float32")
    ):
        R.func_attr({"num_input": 1})
        with R.dataflow():
            lv = R.call_dps_packed("convcheck.region_0", (x,), out_ty=R.Tensor((2, 8), dtype="float32"))
            lv1: R.Tensor((2, 8), dtype="float32") = R.multiply(lv, scale)
            lv2 = R.call_dps_packed("convcheck.region_1", (lv1,), out_ty=R.Tensor((2, 3), dtype="float32"))
            gv: R.Tuple(R.Tensor((2, 3), dtype="float32"), R.Tensor((2, 8), dtype="float32")) = lv2, lv1
            R.output(gv)
        return gv


def load(path: str | Path = Path(__file__).with_suffix(".safetensors")) -> tvm.IRModule:
    weights = {name: tvm.runtime.tensor(array) for name, array in load_file(path).items()}
    return tvm.relax.transform.BindParams("main", weights)(Module)
