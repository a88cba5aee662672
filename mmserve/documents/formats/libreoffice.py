"""The old binary Office formats, RTF and OpenDocument, which LibreOffice turns into today's Office formats."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from mmserve.documents.formats.endings import Format
from mmserve.errors import BadDocument, Fault

# What each becomes, and the Debian package that does it.
CONVERSIONS = {
    Format.WRITER: (Format.WORD, "docx", "libreoffice-writer"),
    Format.IMPRESS: (Format.POWERPOINT, "pptx", "libreoffice-impress"),
    Format.CALC: (Format.EXCEL, "xlsx", "libreoffice-calc"),
}
# The pool limits its CPU time and its memory. This is for one that waits and does nothing.
MAX_WALL_SECONDS = 300
# No macros, no linked pictures or objects, no updates of links, and a sheet's values as they were saved.
SETTINGS = {
    "Common/Security/Scripting": {
        "DisableMacrosExecution": "true",
        "MacroSecurityLevel": "3",
        "BlockUntrustedRefererLinks": "true",
        "DisableActiveContent": "true",
    },
    "Writer/Content/Update": {"Link": "0"},
    "Calc/Content/Update": {"Link": "1"},
    "Calc/Formula/Load": {"ODFRecalcMode": "1", "OOXMLRecalcMode": "1"},
}


class NeedsFolder(Exception):
    """LibreOffice works only on files that have names. No other format needs a folder, so none is made unasked."""


def write_profile(folder: Path) -> None:
    """A profile of its own also keeps it apart from any LibreOffice that the user has open."""
    items = "".join(
        f'<item oor:path="/org.openoffice.Office.{path}"><prop oor:name="{name}"><value>{value}</value></prop></item>'
        for path, settings in SETTINGS.items()
        for name, value in settings.items()
    )
    (folder / "user").mkdir(parents=True)
    (folder / "user" / "registrymodifications.xcu").write_text(
        f'<oor:items xmlns:oor="http://openoffice.org/2001/registry">{items}</oor:items>'
    )


def convert(data: bytes, kind: Format, scratch: Path | None) -> tuple[Format, bytes]:
    result, ending, package = CONVERSIONS[kind]
    if not (program := shutil.which("soffice") or shutil.which("libreoffice")):
        raise BadDocument(
            f"reading this {kind} needs LibreOffice; install it (on Debian, {package}), or save the file as .{ending}",
            Fault.UNSUPPORTED,
        )
    if scratch is None:
        raise NeedsFolder
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        write_profile(folder / "profile")
        (folder / "input").write_bytes(data)
        command = [
            program,
            f"-env:UserInstallation={(folder / 'profile').as_uri()}",
            "--headless",
            "--norestore",
        ]
        subprocess.run(
            [*command, "--convert-to", ending, "input"],
            cwd=folder,
            env={**os.environ, "HOME": name, "TMPDIR": name},
            capture_output=True,
            timeout=MAX_WALL_SECONDS,
        )
        if not (output := folder / f"input.{ending}").exists():
            raise BadDocument(
                f"LibreOffice could not open this {kind}, which is damaged or encrypted, or needs {package}; "
                f"install that, or save the file as .{ending}"
            )
        return result, output.read_bytes()
