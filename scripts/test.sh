#!/usr/bin/env bash
# Installs into .venv and runs the tests. --full adds the slow cases; other arguments go to pytest.
REQUIREMENTS=requirements-dev.txt
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

exec python -m pytest "$@"
