"""The part of a reproducer's script that needs TVM and nothing of convcheck."""

_IMPORT_MODEL = {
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
_COMPILE_AND_RUN = """    print("TVM", tvm.__version__)
    main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    results = main(*map(tvm.runtime.tensor, inputs.values()))
    return [y.numpy() for y in ([results] if isinstance(results, tvm.runtime.Tensor) else results)]
"""


def run_function_source(importer: str) -> str:
    """Return the source of `run(model, inputs)`, for the importer `graph` or `torch`."""
    return f"def run(model, inputs):\n{_IMPORT_MODEL[importer]}{_COMPILE_AND_RUN}"
