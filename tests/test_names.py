import collections
import re
from pathlib import Path

import sgdjax


def test_no_two_public_classes_share_a_name():
    files = Path(sgdjax.__file__).parent.rglob("*.py")
    source = "\n".join(file.read_text(encoding="utf-8") for file in files)
    counts = collections.Counter(re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE))
    assert len(counts) > 50 and [name for name, count in counts.items() if count > 1] == []
