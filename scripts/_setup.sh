# Sourced by the other scripts: puts a .venv that holds the current package on the PATH.
#
# PYTHON chooses the interpreter of a new .venv. A script that sets `needs=training` gets no more
# than that takes: no extras, and the kernels for this processor alone.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

if [[ ! -x $venv/bin/pip ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "stn-toolkit needs Python 3.11 or newer. Set PYTHON to such an interpreter." >&2
    exit 1
  fi
  "$python" -m venv "$venv"
fi
export PATH=$venv/bin:$PATH
# The install compiles no bytecode. If imports kept none either, each of torch's would take seconds.
unset PYTHONDONTWRITEBYTECODE

pip_install() {
  python -m pip install --quiet --no-compile --disable-pip-version-check "$@"
}

# Prints the package's dependencies, and those of the extras that are named.
requirements() {
  python "$root/scripts/requirements.py" "$@"
}

# The arguments are the kernels' targets, and then the extras.
install_package() {
  # In an isolated build these would empty the build folder. A dependency of Hydra needs setuptools.
  pip_install "scikit-build-core>=1.2,<2" cmake ninja "setuptools>=70.1"
  requirements "${@:2}" >"$venv/requirements.txt"
  # The kernels are compiled while pip unpacks torch and the native call path is built against it.
  nice python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation \
    --config-settings=build-dir="$venv/kernels" --config-settings=cmake.define.STN_TARGETS="$1" \
    --editable "$root" | {
    pip_install --no-build-isolation --no-warn-conflicts -r "$venv/requirements.txt" </dev/null
    cd "$root" && python -m stn.backends._calls --after-input
  }
}

# The install is editable, so it is repeated only when the kernels, the dependencies or the
# compiler have changed. Its build folder is kept, so only the kernels that changed are compiled.
sources=$(cd "$root" && {
  cat pyproject.toml kernels/{CMakeLists.txt,probe.cpp} kernels/common/* kernels/cpu/*
  command -v "${CXX:-c++}" || true
  pwd
} | cksum)
installed=$(cat "$venv/installed.cksum" 2>/dev/null || true)
if [[ $installed != "$sources everything" && $installed != "$sources ${needs:=everything}" ]]; then
  echo "Installing stn-toolkit into $venv. The first time takes a few minutes." >&2
  if [[ $needs == training ]]; then
    install_package native
  else
    install_package all dev
  fi
  echo "$sources $needs" >"$venv/installed.cksum"
fi

# If the native call path has left its cache, training builds it again in the background.
if [[ ${needs:-} != training ]]; then
  (cd "$root" && python -m stn.backends._calls)
fi
