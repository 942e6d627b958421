#!/usr/bin/env bash
# Installs into .venv and runs the tests. --full adds the slow cases; other arguments go to pytest.
REQUIREMENTS=requirements-dev.txt
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

# Three workers at most, since many tests start several ranks of their own. On two cores, the third uses the time in
# which tests wait. A file's tests stay on one worker, to share their fixtures, and files run in order, since xdist
# would leave the slowest for last. -n0 runs all in one process. nproc would answer with OMP_NUM_THREADS, if it is set.
workers=()
if (($(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) >= 2)); then
    workers=(-n 3 --dist loadfile --no-loadscope-reorder)
fi
exec python -m pytest "${workers[@]}" "$@"
