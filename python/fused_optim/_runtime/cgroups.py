"""The control groups that limit this process, in both versions of the kernel's interface."""

import re
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_MEMBERSHIP = re.compile(r"^\d+:([^:]*):(.*)$", re.MULTILINE)
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)


def folders(controller: str) -> list[Path]:
    """The folders of this process's group and of the groups around it, whose limits all apply."""
    paths = {
        name: PurePosixPath(path)
        for controllers, path in _MEMBERSHIP.findall(read(_PROCESS / "cgroup"))
        for name in controllers.split(",")
    }
    key = controller if controller in paths else ""  # version 2 names no controller
    found = []
    for root, mount, kind, options in _MOUNT.findall(read(_PROCESS / "mountinfo")):
        mounted = options.split(",") if kind == "cgroup" else [""]
        # A container may mount only its own part of the hierarchy, which begins at `root`.
        if key in mounted and key in paths and paths[key].is_relative_to(root):
            own = paths[key].relative_to(root)
            found += [Path(mount, group) for group in (own, *own.parents)]
    return found


def read(file: Path) -> str:
    """The empty string if the file is missing, as those of the other version are."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""


def numbers(*files: Path) -> list[int]:
    """The numbers in the files. They leave out "max" and -1, which both mean no limit."""
    return [int(word) for file in files for word in read(file).split() if word.isdecimal()]
