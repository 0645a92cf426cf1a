# Sourced by the other scripts: builds a virtual environment if it is missing or out of date, and puts it on PATH.
# VENV, PYTHON and TORCH choose its place, its interpreter and its torch version.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${VENV:-$root/.venv}"
torch="${TORCH:-2.13.0}"
wanted="$torch $root $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"
if [[ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]]; then
    echo "Installing into $venv" >&2
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile "torch==$torch" >&2
    "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root[dev]" >&2
    echo "$wanted" > "$venv/installed"
fi
unset PYTHONDONTWRITEBYTECODE  # pip compiled nothing, so the first import must keep its bytecode.
PATH="$(cd "$venv" && pwd)/bin:$PATH"
export PATH
