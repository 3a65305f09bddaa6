#!/usr/bin/env bash
# The path to a release, run by `make smoke`: builds the wheel, installs it outside the checkout,
# and runs the demo and the drill from it. Only a wheel that passes is left in dist/.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd -P)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH HANDRAIL_CONFIG HANDRAIL_URL

step() { echo "smoke: $*" >&2; }
fail() {
  step "$@"
  exit 1
}

step "building the wheel"
# From a copy, because setuptools would also pack whatever an earlier build left in build/.
mkdir "$scratch/source"
(cd "$root" && git ls-files -z --cached --others --exclude-standard | tar -c --null -T -) |
  tar -x -C "$scratch/source"
cd "$scratch"
"$python" -m build --wheel --outdir . source >build.log 2>&1 || fail "$(cat build.log)"
rm -rf source
wheel=$(echo ./*.whl)
if "$python" -m zipfile -l "$wheel" | tail -n +2 | grep -Ev '^handrail(-[^/]+\.dist-info)?/'; then
  fail "the wheel holds those files outside the package"
fi

step "installing it"
cp "$root/constraints.txt" .
if command -v uv >/dev/null; then
  "$python" -m venv --without-pip venv
  uv pip install --quiet --python venv/bin/python --constraint constraints.txt "$wheel"
else
  "$python" -m venv venv
  venv/bin/pip install --quiet --disable-pip-version-check --no-compile \
    --constraint constraints.txt "$wheel"
fi
handrail=$scratch/venv/bin/handrail

step "running init and the demo"
"$handrail" init new >/dev/null
[ -f new/test_shop.py ] || fail "init wrote no test"
"$handrail" demo --yes --dir demo >demo.log 2>&1 || fail "$(cat demo.log)"
grep -qF '+refunded_cents: 4900' demo.log || fail "the demo refunded nothing: $(cat demo.log)"

step "running the drill"
(cd demo && "$handrail" drill) | tee drill.log
grep -q '^7 of 7 passed' drill.log || fail "the drill did not pass seven of seven"

mkdir -p "$root/dist"
mv "$wheel" "$root/dist/"
step "dist/${wheel#./} passed"
