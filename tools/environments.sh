# What the scripts beside this share. They call its functions from the top of the checkout.

python=${PYTHON:-python3}
bin=bin  # of a virtual environment
if [[ $OSTYPE == msys* || $OSTYPE == cygwin* ]]; then python=${PYTHON:-python} bin=Scripts; fi

fail() {
    echo "$0: $*" >&2
    exit 2
}

# environment FOLDER REQUIREMENT...
# Makes a virtual environment and installs into it, unless that was done for this pyproject.toml.
environment() {
    local folder=$1 stamp
    shift
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "needs Python 3.10 or later, as python3 or in \$PYTHON"
    stamp=$({ echo "$PWD $*"; "$python" -VV; cat pyproject.toml tools/constraints.txt; } | cksum)
    [[ -f $folder/installed && $(<"$folder/installed") == "$stamp" ]] && return

    echo "Installing into $folder" >&2
    local pip=(python -m pip)
    if ! "$python" -m venv "$folder" >/dev/null 2>&1; then
        # Debian packages ensurepip apart, but any pip can fill an environment that has none.
        pip=("$("$python" -c 'import sys; print(sys.executable)')" -m pip --python "$folder/$bin/python")
        "$python" -m venv --without-pip "$folder" && "${pip[@]}" --version >/dev/null ||
            fail "needs Python's venv or pip: apt install python3-venv"
    fi
    VIRTUAL_ENV=$PWD/$folder PATH=$PWD/$folder/$bin:$PATH "${pip[@]}" install --quiet \
        --constraint tools/constraints.txt "$@" >&2 ||
        fail "could not install into $folder"
    echo "$stamp" >"$folder/installed"
}
