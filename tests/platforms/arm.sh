#!/bin/sh
# `arm.sh FOLDER` makes FOLDER/python, which is Python on Arm Linux under qemu, with the packages that the tests need.
# It runs on Debian 12, whose packages it unpacks in the folder, and installs nothing on the machine.
set -eu
project=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1" && cd "$1"
rm -rf python sysroot qemu
mkdir -p state/lists/partial cache/archives/partial && touch state/status

# apt with a database of its own, in which nothing is installed, so that it fetches every dependency.
apt_for() {
  architecture=$1 && shift
  apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o Dir::State="$PWD/state" \
    -o Dir::State::status="$PWD/state/status" -o Dir::Cache="$PWD/cache" "$@"
}

unpack_into() {
  for package in cache/archives/*.deb; do dpkg -x "$package" "$1" && rm "$package"; done
}

apt_for arm64 update || true # a source that has no Arm packages does no harm
apt_for arm64 -y --download-only --no-install-recommends install python3.11 libstdc++6
unpack_into sysroot
apt_for "$(dpkg --print-architecture)" update
apt_for "$(dpkg --print-architecture)" -y --download-only --no-install-recommends install qemu-user-static
unpack_into qemu

site=sysroot/usr/lib/python3/dist-packages
"${PYTHON:-python3}" -m pip install --quiet --no-compile --no-warn-conflicts --target "$site" --only-binary=:all: \
  --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "${project}[dev]"
rm -r "$site/funcgrad" # the tests use the clone's

# -0 makes this script `sys.executable`, so that child processes are emulated too.
cat >python <<END
#!/bin/sh
PYTHONHOME="$PWD/sysroot/usr" exec "$PWD/qemu/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$PWD/sysroot" \\
  -0 "$PWD/python" "$PWD/sysroot/usr/bin/python3.11" "\$@"
END
chmod +x python
