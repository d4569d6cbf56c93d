"""Reruns the pages in docs/tasks, and stores what their examples print and draw."""

import contextlib
import io
import re
from pathlib import Path

TASKS = Path(__file__).parent.parent / "docs" / "tasks"
EXAMPLE = re.compile(r"^(```python\n(.*?)^```\n)(?:\n```text\n.*?^```\n)?", re.DOTALL | re.M)


def with_outputs(page: str) -> str:
    namespace: dict[str, object] = {}

    def run(example: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            exec(example[2], namespace)
        printed = stream.getvalue()
        return example[1] + (printed and f"\n```text\n{printed}```\n")

    return EXAMPLE.sub(run, page)


if __name__ == "__main__":
    with contextlib.chdir(TASKS):  # Figures are saved beside their pages.
        for path in sorted(TASKS.glob("*.md")):
            path.write_text(with_outputs(path.read_text(encoding="utf-8")), encoding="utf-8")
