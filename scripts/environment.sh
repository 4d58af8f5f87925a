# Sourced by the other scripts: sets $root, and makes .venv ready and first on the PATH.
# The argument names the package's extras, such as "[dev]".
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
stamp="$root/.venv/installed${1:-}"
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Setting up $root/.venv" >&2
    [[ -x $root/.venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$root/.venv"
    # In compat mode, a folder called fsptorch beside a script does not hide the package.
    "$root/.venv/bin/pip" install --quiet --disable-pip-version-check \
        --config-settings editable_mode=compat \
        --constraint "$root/constraints.txt" --editable "$root${1:-}" >&2
    echo "$wanted" >"$stamp"
fi
PATH="$root/.venv/bin:$PATH"
