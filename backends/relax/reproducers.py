"""The part of a reproducer's script that needs TVM and nothing of convcheck."""

_IMPORTS = {
    "graph": """    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(onnx.load(model))
""",
    "torch": """    import runpy

    import torch
    import tvm
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    tensors = tuple(map(torch.from_numpy, inputs.values()))
    module = from_exported_program(torch.export.export(runpy.run_path(str(model))["Model"]().eval(), tensors))
""",
}
_RUN = """    print("TVM", tvm.__version__)
    main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    results = main(*map(tvm.runtime.tensor, inputs.values()))
    return [y.numpy() for y in ([results] if isinstance(results, tvm.runtime.Tensor) else results)]
"""


def script(importer: str) -> str:
    return f"def run(model, inputs):\n{_IMPORTS[importer]}{_RUN}"
