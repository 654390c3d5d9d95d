import pytest

from p2node._network import cgroups, memory

V2 = "30 20 0:26 {root} {place} rw shared:4 - cgroup2 cgroup2 rw"
V1 = "31 20 0:27 {root} {place} rw - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("mount", "root", "group", "files", "expected"),
    [
        (V2, "/", "0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 7, "other/memory.max": 1}, [7]),
        (V2, "/", "0::/", {"memory.max": 9, "memory.high": 8}, [9, 8]),
        (V2, "/", "0::/../elsewhere", {"memory.max": 9}, []),
        (V1, "/", "5:cpu:/x\n4:memory:/a", {"a/memory.limit_in_bytes": 5, "memory.limit_in_bytes": 6}, [5, 6]),
        (V1, "/docker/1", "4:memory:/docker/1", {"memory.limit_in_bytes": 4}, [4]),
    ],
)
def test_limits_come_from_the_group_and_its_ancestors(tmp_path, mount, root, group, files, expected):
    place = tmp_path / "c groups"
    for name, value in files.items():
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (place / name).write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text(group)
    mount = mount.format(root=root, place=str(place).replace(" ", r"\040"))
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}\n")
    assert list(cgroups.memory_limits(tmp_path)) == expected


def test_other_systems_have_none(tmp_path):
    assert not list(cgroups.memory_limits(tmp_path))


@pytest.mark.parametrize(("allowed", "expected"), [(400, 300), (150, 128)])
def test_the_default_is_most_of_the_least_limit(monkeypatch, allowed, expected):
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [2**62, allowed << 20])
    assert memory.default_limit() == expected << 20
