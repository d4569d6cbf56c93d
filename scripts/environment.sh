# Shared by scripts/demo, scripts/test and .ci/run, which set $root to the checkout.

# Prints the path of a Python of at least version 3.$1, from PATH or else from pyenv.
find_python() {
  local candidates=(python3 python python3.{19..11}) candidate
  if command -v pyenv >/dev/null; then
    while read -r candidate; do
      candidates+=("$(pyenv root)/versions/$candidate/bin/python")
    done < <(pyenv versions --bare | sort -rV)
  fi
  for candidate in ${PYTHON:+"$PYTHON"} "${candidates[@]}"; do
    "$candidate" -c "import sys; assert sys.version_info >= (3, $1); print(sys.executable)" \
      2>/dev/null && return
  done
  echo "This needs Python 3.$1 or later. Install it, or name it in \$PYTHON." >&2
  return 1
}

# Makes the virtual environment $1 on Python 3.$2 or later, holding the checkout with the extras
# $3. Further arguments go to pip. Does nothing if that is done and pyproject.toml has not changed.
prepare() {
  local venv=$1 minor=$2 extras=${3:-} python
  local stamp="$venv/installed-$extras.toml"
  cmp -s "$root/pyproject.toml" "$stamp" && return
  echo "Installing sgdjax into $venv ..." >&2
  if [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python "$minor")
    "$python" -m venv "$venv"
  fi
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    --editable "$root${extras:+[$extras]}" "${@:4}"
  cp "$root/pyproject.toml" "$stamp"
}
