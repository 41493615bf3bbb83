"""The versions of Ascend's driver and toolkit."""

import os
import platform
import re
import subprocess
from pathlib import Path


def get_npu_versions() -> tuple[str, str]:
    """The driver's "Software Version", and CANN's. Raises RuntimeError if either is unknown."""
    return _software_version(), _cann_version()


def check_ipc_version_support(
    software: str | None = None,
    cann: str | None = None,
    *,
    software_version: str | None = None,
    cann_version: str | None = None,
) -> bool:
    """Whether the driver is at least 25.3.rc1, and CANN at least 8.3.rc1.

    Args:
        software: the version of Ascend's driver.
        cann: the version of the CANN toolkit.
        software_version: verl's name for `software`.
        cann_version: verl's name for `cann`.

    >>> check_ipc_version_support("25.5.t3.b001", "8.3.RC1.2")
    True
    """
    given = (software, software_version), (cann, cann_version)
    if any(pair.count(None) != 1 for pair in given):
        raise TypeError("check_ipc_version_support takes one software version and one of CANN")
    versions = [_ordered(short or long or "") for short, long in given]
    return versions[0] >= _ordered("25.3.rc1") and versions[1] >= _ordered("8.3.rc1")


def _ordered(version: str) -> tuple[int, int, bool, int]:
    """Release candidates come first. A test build, such as 25.5.t3, counts as its release."""
    match = re.match(r"(\d+)\.(\d+)(?:\.?rc(\d+))?(?!\w)", version.strip().lower())
    if not match:
        raise RuntimeError(f"Invalid Ascend version {version!r}; expected one such as 25.3.rc1")
    return int(match[1]), int(match[2]), match[3] is None, int(match[3] or 0)


def _software_version() -> str:
    """A container sees only some cards, under their own numbers."""
    visible = (os.environ.get(f"ASCEND{kind}_VISIBLE_DEVICES", "") for kind in ("", "_RT"))
    cards = dict.fromkeys([*re.findall(r"\d+", ",".join(visible)), *map(str, range(16))])
    for card in cards:
        command = ["npu-smi", "info", "-t", "board", "-i", card]
        try:
            result = subprocess.run(command, capture_output=True, timeout=60, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RuntimeError(f"could not run npu-smi: {error}") from error
        output = result.stdout.decode(errors="replace")
        if match := re.search(r"^\s*Software Version[ \t]*:[ \t]*(\S+)", output, re.MULTILINE):
            return match[1]
    raise RuntimeError(f"npu-smi gave no Software Version for any card: {output.strip()}")


def _cann_version() -> str:
    home = os.environ.get("ASCEND_HOME_PATH") or "/usr/local/Ascend/ascend-toolkit/latest"
    path = Path(home, f"{platform.machine()}-linux", "ascend_toolkit_install.info")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise RuntimeError(
            f"could not read CANN's version ({error}); set ASCEND_HOME_PATH"
        ) from error
    if match := re.search(r"^[ \t]*version[ \t]*=[ \t]*(\S+)", text, re.MULTILINE):
        return match[1]
    raise RuntimeError(f"{path} has no version= line")
