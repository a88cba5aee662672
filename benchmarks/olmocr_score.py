"""Runs olmOCR-bench's checks and prints each result as JSON. `quality.py` starts it in the scorer's own Python.

python olmocr_score.py DATA MARKDOWN_FOLDER
"""

import json
import shutil
import sys
from functools import partialmethod
from pathlib import Path

from olmocr.bench.tests import BaselineTest, load_tests
from playwright.sync_api import BrowserType

if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    if chromium := shutil.which("chromium"):
        BrowserType.launch = partialmethod(BrowserType.launch, executable_path=chromium)
    checks = [check for path in sorted(data.glob("*.jsonl")) for check in load_tests(str(path))]
    # As the project's own command does, each PDF that has no baseline check gets one.
    pdfs = {str(path.relative_to(data / "pdfs")) for path in (data / "pdfs").rglob("*.pdf")}
    for pdf in sorted(pdfs - {check.pdf for check in checks if check.type == "baseline"}):
        checks.append(BaselineTest(id=f"{pdf}_baseline", pdf=pdf, page=1, type="baseline"))
    for check in checks:
        markdown = (folder / f"{check.pdf.removesuffix('.pdf')}_pg{check.page}_repeat1.md").read_text()
        passed, reason = check.run(markdown)
        print(json.dumps({"kind": check.type, "pdf": check.pdf, "passed": bool(passed), "reason": reason}))
