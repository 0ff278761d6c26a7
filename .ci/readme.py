"""Run the README's shell and Python blocks, in order, as a newcomer would."""

import re
import subprocess
import sys
from pathlib import Path


def as_script(block: str) -> str:
    """Turn a shell block into a script.

    A command may also exit with the status that its comment names, as in `# exits 3 without a GPU`.
    """
    lines = []
    for line in block.splitlines():
        command, _, comment = line.partition("  #")
        if command.startswith("make test"):  # .ci/run calls these targets itself.
            continue
        allowed_status = re.search(r"exits (\d)", comment)
        if allowed_status:
            command += f" || test $? = {allowed_status[1]}"
        lines.append(command)
    return "\n".join(lines)


def main() -> None:
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", Path("README.md").read_text(), re.MULTILINE | re.DOTALL)
    assert {language for language, _ in blocks} == {"sh", "python"}, "the README has lost its examples"
    for language, block in blocks:
        command = ["bash", "-exc", as_script(block)] if language == "sh" else [sys.executable, "-c", block]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
