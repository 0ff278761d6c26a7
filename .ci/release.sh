#!/usr/bin/env bash
# The main job from a built wheel and from a git URL: outside the checkout, with no extras, and on the oldest torch.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

main_job() {
    env/bin/convcheck compare model.pt --backends relax,tensorrt --no-cache && status=0 || status=$?
    test "$status" = 0 -o "$status" = 3  # 3 without a GPU
    env/bin/python -c "
import convcheck
report = convcheck.report('convcheck-out')
assert report['graph'].passed and report['relax'].passed and '$checkout' not in convcheck.__file__"
    grep -q "<style>" convcheck-out/report.html
}

mkdir source
git -C "$checkout" ls-files -z | tar -C "$checkout" --null -cf - -T - | tar -C source -xf -
python3 -m venv env
env/bin/python -m pip wheel --quiet --no-deps --wheel-dir wheels ./source
oldest=$(sed -n 's/^ *"torch>=\(.*\)",$/\1/p' source/pyproject.toml)
env/bin/python -m pip install --quiet "torch==$oldest.0"
env/bin/python -m pip install --quiet wheels/*.whl
env/bin/python -c "import torch; assert torch.__version__.startswith('$oldest.'), 'the install has replaced torch'"
env/bin/python source/examples/make_model.py model.pt
rm -rf source
main_job
env/bin/convcheck doctor | tee doctor.txt
grep -q 'pip install "\.\[openvino\]"' doctor.txt

env/bin/python -m pip uninstall --quiet --yes convcheck
env/bin/python -m pip install --quiet "git+file://$checkout"
main_job
