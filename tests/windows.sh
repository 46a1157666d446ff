#!/usr/bin/env bash
# Runs tests on Python for Windows, under Wine, with Keras on torch: tests/windows.sh [pytest's arguments]
# It needs wine, MinGW's gcc, micromamba and uv. On Debian: apt-get install wine wine64 gcc-mingw-w64-x86-64-win32
set -euo pipefail
cd "$(dirname "$0")/.."
base=${XDG_CACHE_HOME:-$HOME/.cache}/ckptstructs-wine
export WINEPREFIX=$base/prefix WINEDEBUG=-all
export WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n,b'

if [ ! -f "$base/conda/python.exe" ]; then
  mkdir -p "$base"
  wine winecfg -v win10
  # Wine 8 has no ProcessPrng, without which no extension that is written in Rust loads.
  echo 'int __stdcall SystemFunction036(void *, unsigned long);
        __declspec(dllexport) int ProcessPrng(void *to, unsigned long long n) { return SystemFunction036(to, n); }' |
    x86_64-w64-mingw32-gcc -x c - -shared -ladvapi32 -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
  micromamba create --yes --quiet --prefix "$base/conda" --platform win-64 --channel conda-forge python=3.11
fi

# TensorFlow has not been tried there, and later versions of NumPy and torch need more than Wine has.
sed -n '/^install_requires/,/^$/s/^ \+\([a-z].*\)/\1/p' setup.cfg | grep -v '^tensorflow' |
  uv pip install --quiet --no-config --python-platform windows --python-version 3.11 --only-binary :all: \
    --target "$base/conda/Lib/site-packages" -r - 'numpy<2' torch==2.8.0 pytest hypothesis

# The first needs the package installed, and torch crashes under Wine in the second.
[ $# -gt 0 ] || set -- tests/storage tests/formats tests/cli tests/runs/test_manager.py tests/training/test_callback.py \
  -k 'not installed_package and not only_advice_that_can_be_followed'
export PYTHONPATH="Z:$PWD" KERAS_BACKEND=torch KMP_AFFINITY=disabled
# Under Wine, its standard streams must be pipes.
: | wine "$base/conda/python.exe" -B -m pytest -q -p no:cacheprovider "$@" 2>&1 | cat
