# The other scripts source this file. It installs stn-toolkit into .venv, and puts .venv/bin on the
# PATH.
#
# The environment variable PYTHON selects the interpreter for a new .venv. If the calling script
# sets `needs=training`, no optional dependencies are installed, and the kernels are built only for
# this machine's processor.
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
# Let Python cache bytecode on import, because pip runs with --no-compile and so writes none.
# Without cached bytecode, every `import torch` would take seconds.
unset PYTHONDONTWRITEBYTECODE

pip_install() {
  python -m pip install --quiet --no-compile --disable-pip-version-check "$@"
}

# Prints the package's dependencies, including those of the extras given as arguments.
requirements() {
  python "$root/scripts/requirements.py" "$@"
}

# Installs the package. The first argument says which CPU instruction sets to build the kernels for.
# Any further arguments are the names of extras to install, such as `dev`.
install_package() {
  # Install the build tools into .venv and build without pip's isolation, because an isolated build
  # would empty the build folder. setuptools is among the tools because it is needed to build one of
  # Hydra's dependencies.
  pip_install "scikit-build-core>=1.2,<2" cmake ninja "setuptools>=70.1"
  requirements "${@:2}" >"$venv/requirements.txt"
  # To save time, the two sides of this pipe run in parallel. The left side compiles the kernels.
  # The right side installs torch, and then builds the C++ extension that speeds up operator calls.
  nice python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation \
    --config-settings=build-dir="$venv/kernels" --config-settings=cmake.define.STN_TARGETS="$1" \
    --editable "$root" | {
    pip_install --no-build-isolation --no-warn-conflicts -r "$venv/requirements.txt" </dev/null
    cd "$root" && python -m stn.backends._calls --after-input
  }
}

# The install is editable, so changes to Python files need no new install. The package is
# reinstalled only when the kernels, the dependencies or the compiler have changed. The build folder
# is kept, so only the kernels that changed are compiled.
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

# Build the C++ extension that speeds up operator calls, unless a cached build exists. If the
# calling script sets `needs=training`, skip this, because training builds it in the background.
if [[ ${needs:-} != training ]]; then
  (cd "$root" && python -m stn.backends._calls)
fi
