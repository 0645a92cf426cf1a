# Sourced by the other scripts. `use_environment run` or `use_environment dev` installs what that needs into a virtual
# environment, unless it is there, and puts the environment on PATH.
# VENV, PYTHON and TORCH choose its place, its interpreter and its torch version.
# INSTALLER=uv is several times quicker than pip, but takes only torch from the sources that pip is set up with.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${VENV:-$root/.venv}"
torch="${TORCH:-2.13.0}"

has_gpu() {
    nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'
}

install_with_uv() (
    wheels="$(mktemp -d)" || exit
    trap 'rm -r "$wheels"' EXIT
    "$venv/bin/python" -m pip install "uv>=0.13,<0.14" &&
        "$venv/bin/python" -m pip download --no-deps --dest "$wheels" "torch==$torch" &&
        "$venv/bin/uv" pip install --python "$venv/bin/python" "$wheels"/*.whl "$@"
)

install_packages() {
    [[ -x "$venv/bin/pip" ]] || "${PYTHON:-python3}" -m venv "$venv"
    if [[ "${INSTALLER:-pip}" != uv ]] || ! install_with_uv "$@"; then
        "$venv/bin/python" -m pip install --no-compile "torch==$torch" "$@"
    fi
}

use_environment() {
    local purpose="$1" packages sources
    if [[ "$purpose" == dev ]]; then
        packages=(--editable "$root[dev]")
    else
        packages=(--requirement "$root/requirements.txt")
        if has_gpu; then
            packages+=("$(grep -o -m 1 'triton>=[^;]*' "$root/pyproject.toml")")
        fi
    fi
    sources="$torch $root $(cat "$root"/requirements*.txt "$root/pyproject.toml" | cksum)"
    case "$(cat "$venv/installed" 2>/dev/null)" in
    "$sources dev" | "$sources $purpose") ;;
    *)
        echo "Installing into $venv. Later calls skip this." >&2
        install_packages "${packages[@]}" >&2
        echo "$sources $purpose" >"$venv/installed"
        echo "Installed, after $SECONDS s. The first start is slow too, while Python compiles its bytecode." >&2
        ;;
    esac
    unset PYTHONDONTWRITEBYTECODE # The install compiled nothing, so the first import must keep its bytecode.
    PATH="$(cd "$venv" && pwd)/bin:$PATH"
    export PATH
}
