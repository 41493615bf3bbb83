"""Trees of files that stand for the kernel's control groups."""

from fused_optim._runtime import cgroups

V2 = ["/ unified cgroup2 rw"]
V1 = ["/ cpu,cpuacct cgroup rw,cpu,cpuacct", "/ memory cgroup rw,memory", *V2]


def fake_groups(monkeypatch, folder, own, mounts, files):
    """`own` is /proc/self/cgroup, and a mount is "root folder type options"."""
    lines = ["20 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw"]
    for root, point, kind, options in map(str.split, mounts):
        lines.append(f"30 20 0:30 {root} {folder / point} rw shared:9 - {kind} cgroup {options}")
    for name, text in {"cgroup": own, "mountinfo": "\n".join(lines), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_PROCESS", folder)
