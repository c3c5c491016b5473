#!/bin/sh
# `windows.sh FOLDER` makes FOLDER/python, which is Python on x86-64 Windows under Wine, with the packages that the
# tests need.
set -eu
for program in wine micromamba; do
  command -v $program >/dev/null || { echo "$program is missing. See docs/contributing.md." >&2 && exit 1; }
done
project=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1" && cd "$1"
rm -rf python env

micromamba create --quiet --yes --prefix "$PWD/env" --platform win-64 --channel conda-forge python=3.12
rm env/DLLs/_wmi.pyd # Wine 8 aborts in the query behind platform.machine()

# pip judges "only on Windows" by the machine that it runs on, so it would leave out colorama and tzdata.
site=env/Lib/site-packages
"${PYTHON:-python3}" -m pip install --quiet --no-compile --no-warn-conflicts --target "$site" --only-binary=:all: \
  --python-version 3.12 --platform win_amd64 "${project}[dev]" colorama tzdata
rm -r "$site/funcgrad" # the tests use the clone's

WINEPREFIX=$PWD/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10

# ucrtbase=n picks Microsoft's own C runtime, which the environment holds, over Wine's. Python under Wine does not
# start if its output is a file, hence the pipe.
cat >python <<END
#!/bin/bash
set -o pipefail
export WINEPREFIX="$PWD/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
export WINEPATH="Z:$PWD/env;Z:$PWD/env/Library/bin" PYTHONPATH="Z:\$PYTHONPATH"
wine "$PWD/env/python.exe" "\$@" </dev/null 2>&1 | cat
END
chmod +x python
