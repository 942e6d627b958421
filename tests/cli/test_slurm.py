"""scripts/slurm_requeue.sbatch, between stand-ins for Slurm's commands and for Python."""

import os
import subprocess

import pytest

from tests.support.runs import ROOT

STAND_INS = {
    "scontrol": 'if [[ $1 == show ]]; then printf "node1\\nnode2\\n"; else echo "scontrol $*"; fi',
    "srun": 'echo "srun $1"; SLURM_PROCID=5 SLURM_LOCALID=1 exec "${@:2}"',
    "python": 'echo "rank $RANK ($LOCAL_RANK) of $WORLD_SIZE at $MASTER_ADDR"; printf "[%s]" "$@"; echo; exit $STATUS',
}
JOB = {"SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_NTASKS": "8", "SLURM_CPUS_PER_TASK": "6"}


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (2, False), (138, True), (143, True)])
def test_each_task_is_a_rank_and_only_a_saved_stop_is_requeued(tmp_path, status, requeued):
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{code}\n")
        (tmp_path / name).chmod(0o755)
    variables = JOB | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATUS": str(status)}
    command = ["bash", ROOT / "scripts" / "slurm_requeue.sbatch", "--output_dir", "my run"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    expected = ["srun --cpus-per-task=6", "rank 5 (1) of 8 at node1", "[train_mem.py][--output_dir][my run]"]
    if requeued:
        expected.append("scontrol requeue 77")
    assert (done.returncode, done.stdout.splitlines()) == (status, expected)
