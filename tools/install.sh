# shellcheck shell=bash
# Installs missing tools, for the other scripts. Only Debian packages go outside target/.

tools=$PWD/target/tools
export PATH=$tools/python/bin:$tools/conda/bin:$tools/cargo/bin:$PATH:/usr/sbin

debian() {
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Not on Debian; what needs these fails unless you have them: ${missing[*]}" >&2
    return 0
  fi
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

python_packages() {
  [ -x "$tools/python/bin/pip" ] || python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install -q "$@"
}

# conda_forge PROGRAM PACKAGE
conda_forge() {
  local verb=create
  ! command -v "$1" >/dev/null || return 0
  if ! command -v micromamba >/dev/null; then
    echo "What needs $1 will fail: install it, or micromamba so that this script can." >&2
    return 0
  fi
  [ ! -d "$tools/conda/conda-meta" ] || verb=install
  micromamba "$verb" -q -y -p "$tools/conda" -c conda-forge "$2"
}
