import pytest

from steadytune.distributed import host_memory


@pytest.mark.parametrize(
    ("membership", "root", "limit_file", "unlimited", "usage"),
    [
        ("0::/job/step", "", "memory.max", "max", "anon 300\nfile 600\nshmem 50"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", 2**63, "total_rss 300\ntotal_shmem 50"),
    ],
)
def test_a_limit_on_an_outer_control_group_counts(
    tmp_path, monkeypatch, membership, root, limit_file, unlimited, usage
):
    (tmp_path / "membership").write_text(f"3:cpu:/other\n{membership}\n")
    for name, limit in (("job", 1000), ("job/step", unlimited)):
        (tmp_path / root / name).mkdir(parents=True)
        (tmp_path / root / name / limit_file).write_text(f"{limit}\n")
        (tmp_path / root / name / "memory.stat").write_text(usage)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    assert host_memory.available_bytes() == 650
