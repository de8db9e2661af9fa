#!/bin/sh
# The last step of `toolyard vm image build`, inside the new system. It leaves the kernel, and the modules that the
# guest's first process loads in the order of their names, in /boot/toolyard.
set -eu

# `pip install` and `npm install -g` go to the home, which needs no root and outlives a rebuild.
cat > /etc/profile.d/home-installs.sh << 'END'
export PATH="$HOME/.local/bin:$PATH"
export NPM_CONFIG_PREFIX="$HOME/.local"
export PIP_BREAK_SYSTEM_PACKAGES=1
END
# Each boot's first command waits for a login shell, and an emulator is slow to start a program that is new to it.
# shellcheck disable=SC2016
sed -i 's|"$(id -u)"|"${EUID:-$(id -u)}"|; s|$(run-parts --list .* /etc/profile.d)|/etc/profile.d/*.sh|' /etc/profile
useradd --uid 1000 --user-group --home-dir /home/dev --no-create-home --shell /bin/bash dev
echo workspace > /etc/hostname
printf '127.0.0.1 localhost workspace sandbox\n::1 localhost\n' > /etc/hosts

release=$(basename "$(find /lib/modules -mindepth 1 -maxdepth 1 | sort -V | tail -n 1)")
mkdir -p /boot/toolyard/modules
cp "/boot/vmlinuz-$release" /boot/toolyard/kernel
number=10
modprobe --set-version "$release" --show-depends --all virtio_pci virtio_blk virtio_console squashfs ext4 overlay |
  awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
  target=/boot/toolyard/modules/$number-$(basename "${module%%.ko*}").ko
  case $module in
    *.xz) xz --decompress --stdout "$module" > "$target" ;;
    *.zst) zstd --decompress --stdout "$module" > "$target" ;;
    *) cp "$module" "$target" ;;
  esac
  number=$((number + 1))
done
