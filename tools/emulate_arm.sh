#!/bin/sh
# Makes FOLDER/python, which is Debian 12's Python for 64-bit Arm under QEMU, with what uopc's tests
# need. It only unpacks packages into that folder, 800 MB of them. ARM_CPU names one of QEMU's CPUs.
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd)

# unpack ARCHITECTURE DESTINATION PACKAGE...
unpack() {
    state=$folder/apt-$1
    options="-qq -o APT::Architecture=$1 -o APT::Architectures=$1 -o APT::Sandbox::User=root"
    options="$options -o Dir::State::Lists=$state -o Dir::Cache=$state"
    options="$options -o Dir::State::status=/dev/null"
    destination=$folder/$2
    shift 2
    mkdir -p "$state/partial"
    (cd "$state" && apt-get $options update && apt-get $options download "$@")
    for package in "$state"/*.deb; do dpkg --extract "$package" "$destination"; done
    rm -r "$state"
}

unpack "$(dpkg --print-architecture)" qemu qemu-user-static
unpack arm64 system python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libc6 libgcc-s1 \
    libstdc++6 libbz2-1.0 libcrypt1 libexpat1 libffi8 liblzma5 libsqlite3-0 libssl3 libuuid1 zlib1g
"${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --target "$folder/packages" \
    --only-binary :all: --python-version 3.11 --platform manylinux_2_28_aarch64 \
    --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    'llvmlite>=0.50,<0.51' hypothesis numpy pytest pytest-xdist safetensors tqdm

# With -0, sys.executable is this script, so the processes that uopc starts are emulated too.
cat > "$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/system/usr" PYTHONPATH="$folder/packages:\$PWD"
exec "$folder/qemu/usr/bin/qemu-aarch64-static" -cpu "\${ARM_CPU:-max,pauth=off,sve=off}" \\
    -L "$folder/system" -0 "$folder/python" "$folder/system/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
