# Sourced by the other scripts: makes .venv in the checkout and installs trtregions into it.
# $1 names the extras, such as "[test]". PYTHON and VENV choose another interpreter or folder.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
cd "$root"
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".$1"
export PATH="$venv/bin:$PATH"
