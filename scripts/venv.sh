# Source this to enter the checkout's .venv, which is created and filled with the files named in $REQUIREMENTS if needed.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
if [[ ! -x .venv/bin/python ]]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "steadytune needs Python 3.11 or later.")'
    python3 -m venv .venv
fi
source .venv/bin/activate

stamp=.venv/installed-$(cat requirements*.txt | cksum | cut -d' ' -f1)-$REQUIREMENTS
if [[ ! -e $stamp ]]; then
    echo "Installing $REQUIREMENTS into .venv, which takes a few minutes."
    # DeepSpeed's setup looks for torch, so torch goes first.
    python -m pip install --quiet "$(grep '^torch==' requirements.txt)"
    python -m pip install --quiet -r "$REQUIREMENTS"
    python -m pip install --quiet --no-deps --editable .
    touch "$stamp"
fi
