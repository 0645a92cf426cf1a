# Sourced by the other scripts: builds a virtual environment if it is missing or out of date, and puts it on PATH.
# VENV, PYTHON and TORCH choose its place, its interpreter and its torch version.
# INSTALLER=uv is several times quicker than pip, but takes only torch from the sources that pip is set up with.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${VENV:-$root/.venv}"
torch="${TORCH:-2.13.0}"
wanted="$torch $root $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"

install_with_uv() (
    wheels="$(mktemp -d)" || exit
    trap 'rm -r "$wheels"' EXIT
    "$venv/bin/python" -m pip install --quiet "uv>=0.13,<0.14" &&
        "$venv/bin/python" -m pip download --quiet --no-deps --dest "$wheels" "torch==$torch" &&
        "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$wheels"/*.whl --editable "$root[dev]"
)

if [[ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]]; then
    echo "Installing into $venv" >&2
    [[ -x "$venv/bin/pip" ]] || "${PYTHON:-python3}" -m venv "$venv"
    if [[ "${INSTALLER:-pip}" != uv ]] || ! install_with_uv >&2; then
        "$venv/bin/python" -m pip install --quiet --no-compile "torch==$torch" >&2
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root[dev]" >&2
    fi
    echo "$wanted" > "$venv/installed"
fi
unset PYTHONDONTWRITEBYTECODE  # The install compiled nothing, so the first import must keep its bytecode.
PATH="$(cd "$venv" && pwd)/bin:$PATH"
export PATH
