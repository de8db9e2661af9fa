# shellcheck shell=bash
# Sourced by the scripts that build and run Toolyard. Installs what is missing, and only that.

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

have() {
  case $1 in
    initdb) command -v initdb > /dev/null || compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null ;;
    venv) python3 -c 'import ensurepip' 2> /dev/null ;;
    *) PATH=$PATH:/usr/sbin command -v "$1" > /dev/null ;;
  esac
}

# Each argument is PROGRAM:DEBIAN_PACKAGE.
install_missing() {
  local pair packages=()
  for pair in "$@"; do
    have "${pair%%:*}" || packages+=("${pair#*:}")
  done
  [ ${#packages[@]} -gt 0 ] || return 0
  if ! have apt-get; then
    echo "Install these with your package manager, then run this again: ${packages[*]}" >&2
    return 1
  fi
  echo "Installing ${packages[*]}" >&2
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >&2
  # Debian starts a NATS with no password on every address. Toolyard runs its own.
  if [[ " ${packages[*]} " == *" nats-server "* && -d /run/systemd/system ]]; then
    as_root systemctl disable --now nats-server >&2
  fi
}

install_prerequisites() {
  install_missing cc:build-essential git:git curl:curl initdb:postgresql nats-server:nats-server
  have cargo || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  if ! have cargo; then
    echo "Installing Rust with rustup, under $HOME" >&2
    curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
  fi
}
