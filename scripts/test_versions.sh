#!/usr/bin/env bash
# Runs the tests on the oldest and the newest supported TensorFlow and Keras.
# Usage: scripts/test_versions.sh [oldest|newest] [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for versions in ${1:-oldest newest}; do
  case $versions in
    oldest) pins=("tensorflow==2.19.*" "keras==3.10.*") ;;
    newest) pins=(tensorflow keras) ;;
    *) echo "Expected oldest or newest. Received: $versions" >&2; exit 2 ;;
  esac
  python3 -m venv "$scratch/$versions"
  "$scratch/$versions/bin/pip" install --quiet -e ".[dev]" "${pins[@]}"
  "$scratch/$versions/bin/pytest" "${@:2}"
done
