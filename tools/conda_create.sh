#!/usr/bin/env bash
# Installs packages of conda-forge into a folder.
# usage: conda_create.sh FOLDER PACKAGE...
set -euo pipefail

conda="$(command -v micromamba || command -v mamba || command -v conda)" || {
  echo "This needs micromamba, mamba or conda on PATH, to install ${*:2}" >&2
  exit 1
}
"$conda" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
