#!/usr/bin/env bash
# Unpacks into FOLDER the Debian packages that the C++ or the Python tests need and the system
# lacks. It installs nothing and needs no root. Any programs are then in FOLDER/bin.
# Usage: fetch_tools.sh cpp|python FOLDER
set -euo pipefail
mkdir -p "$2/bin"
cd "$2"

missing=()
if [ "$1" = cpp ]; then
  [ -e /usr/include/gtest/gtest.h ] || missing+=(libgtest-dev)
else
  [ -e /usr/share/i18n/locales/de_DE ] || missing+=(locales)
  command -v dot >/dev/null || missing+=(graphviz)
  command -v chromedriver >/dev/null || missing+=(chromium chromium-driver fonts-liberation)
fi
[ "${#missing[@]}" -gt 0 ] || exit 0
if ! command -v apt-get >/dev/null; then
  echo "The tests need what Debian calls: ${missing[*]}. Install them, and run make again." >&2
  exit 2
fi

mkdir -p apt/lists/partial apt/archives/partial
apt=(apt-get -qq -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt"
  -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
"${apt[@]}" install --yes --reinstall --download-only --no-install-recommends "${missing[@]}"
for package in apt/archives/*.deb; do dpkg --extract "$package" .; done
rm -r apt

cat >fonts.conf <<END
<fontconfig>
  <dir>$PWD/usr/share/fonts</dir><dir>/usr/share/fonts</dir><cachedir>$PWD/cache</cachedir>
</fontconfig>
END

# Only these programs may see the unpacked libraries.
libraries=lib/$(uname -m)-linux-gnu
for program in usr/bin/dot usr/bin/chromedriver usr/lib/chromium/chromium; do
  [ -e "$program" ] || continue
  cat >"bin/${program##*/}" <<END
#!/bin/sh
export LD_LIBRARY_PATH="$PWD/usr/$libraries:$PWD/$libraries:$PWD/usr/$libraries/pulseaudio"
export FONTCONFIG_FILE="$PWD/fonts.conf" GVBINDIR="$PWD/usr/$libraries/graphviz"
exec "$PWD/$program" "\$@"
END
  chmod +x "bin/${program##*/}"
done
[ ! -e bin/dot ] || bin/dot -c # it lists its plugins once
