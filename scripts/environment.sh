# Shared by the scripts beside it, which set $root to the top of the repository and then source this.
# Nothing here needs root, and everything goes into .venv/, .tools/ or uv's cache.

venv=$root/.venv
tools=$root/.tools

fail() {
    echo "$*" >&2
    exit 1
}

find_python() {
    for python in ${PYTHON:+"$PYTHON"} python3 python python3.14 python3.13 python3.12 python3.11; do
        if python=$("$python" -c 'import sys; sys.exit(1) if sys.version_info < (3, 11) else print(sys.executable)' 2>/dev/null); then
            return
        fi
    done
    fail "Perdure needs Python 3.11 or newer, and there is none on PATH. Install one, or name it: PYTHON=/path/to/python $0"
}

install_uv() {
    echo "Installing uv into $tools" >&2
    pip_python=$python
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        pip_python=$tools/pip/bin/python
        "$python" -m venv --clear "$tools/pip" >/dev/null 2>&1 ||
            fail "$python has neither pip nor ensurepip. Install pip (on Debian and Ubuntu: python3-venv) or uv."
    fi
    PIP_USER=0 PIP_REQUIRE_VIRTUALENV=0 PIP_ROOT_USER_ACTION=ignore \
        "$pip_python" -m pip install --quiet --disable-pip-version-check --no-cache-dir --only-binary :all: \
        --upgrade --target "$tools/uv" uv >&2 || fail "uv could not be installed. pip's message is above."
    rm -rf "$tools/pip"
}

# An older uv cannot install dependency groups.
usable_uv() {
    "$1" pip install --help 2>/dev/null | grep -e --group >/dev/null
}

# Sets $python and $uv.
find_tools() {
    find_python
    uv=uv
    if ! usable_uv "$uv"; then
        uv=$tools/uv/bin/uv
        usable_uv "$uv" || install_uv
    fi
    # uv ignores pip's settings, and a machine that reaches packages through a mirror often has no others.
    index=${PIP_INDEX_URL:-$("$python" -m pip config get global.index-url 2>/dev/null || true)}
    if [ -n "$index" ] && [ -z "${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-}" ]; then
        export UV_DEFAULT_INDEX="$index"
    fi
    export UV_SYSTEM_CERTS="${UV_SYSTEM_CERTS:-true}"
    cache=$("$uv" cache dir)
    if ! { mkdir -p "$cache" 2>/dev/null && [ -w "$cache" ]; }; then
        export UV_CACHE_DIR="$tools/cache"
    fi
}

# set_up NAME ARGUMENTS...: add these to .venv at the locked versions, unless that is done. It removes nothing.
set_up() {
    stamp=$venv/.set-up-$1
    shift
    wanted="$root $* $(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum)"
    if [ -x "$venv/bin/python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    find_tools
    echo "Setting up $venv" >&2
    if [ ! -x "$venv/bin/python" ]; then
        rm -rf "$venv"
        "$uv" venv --quiet --no-project --python "$python" "$venv"
    fi
    (cd "$root" && "$uv" pip install --quiet --python "$venv/bin/python" --constraints requirements.lock "$@")
    printf '%s\n' "$wanted" >"$stamp"
}
