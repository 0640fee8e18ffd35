# Sourced by the other scripts: makes .venv from the pinned constraints, and puts it on PATH.
# Usage: . scripts/venv.sh [EXTRAS]. With MESHLAUNCH_VENV=none, the Python at hand is used as it is.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [ "${MESHLAUNCH_VENV:-}" != none ]; then
    stamp="$root/.venv/installed-${1:-base}"
    wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "meshlaunch needs Python 3.11 or newer.")'
        echo "Installing into $root/.venv; this takes a few minutes, once." >&2
        [ -x "$root/.venv/bin/pip" ] || python3 -m venv "$root/.venv"
        "$root/.venv/bin/pip" install --quiet -c "$root/constraints.txt" -e "$root${1:+[$1]}"
        echo "$wanted" >"$stamp"
    fi
    export PATH="$root/.venv/bin:$PATH"
fi
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
