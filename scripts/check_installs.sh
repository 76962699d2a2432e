#!/usr/bin/env bash
# Installs the last commit as a wheel, an sdist and a git URL, and uses each outside the checkout.
# It takes the dependencies from the active environment, which needs the `dev` extra.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
cp source/examples/quickstart.py .

for package in dist/*.whl dist/*.tar.gz "git+file://$scratch/source"; do
  rm -rf installed
  pip install --quiet --no-deps --target installed "$package"
  test -f installed/tfgradkit/py.typed
  test -f installed/tfgradkit/optimizers/twins.pyi
  PYTHONPATH=installed python -c '
import warnings, keras
warnings.simplefilter("error")
import tfgradkit
assert "installed" in tfgradkit.__file__, tfgradkit.__file__'
  PYTHONPATH=installed python quickstart.py --epochs 2 | tail -n 1
done
