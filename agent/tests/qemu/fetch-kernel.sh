#!/bin/sh
# Downloads Debian's newest generic kernel of SERIES into CACHE, unless it is cached already.
# Prints the directory that holds `vmlinuz`, and under `root/` the modules that the tests load.
# Usage: fetch-kernel.sh SERIES CACHE
set -eu
series=$1 cache=$2
modules='veth bridge nf_tables nft_meta_bridge crc32c_generic sch_ingress cls_bpf
    bonding 8021q vrf dummy sch_netem virtio_pci virtio_net e1000e vmxnet3'
# A change to the list of modules invalidates the cache.
kernel=$cache/linux-$series-$(echo "$modules" | cksum | cut -d' ' -f1)

download_package() {
    package=$(apt-cache search --names-only "^linux-image-$series\.[0-9][^-]*(-[0-9]+)?-amd64\$" |
        cut -d' ' -f1 | sort -V | tail -n1)
    [ -n "$package" ] && (cd "$work" && apt-get -qq download "$package")
}

# Copies each named module and its dependencies. A built-in module has no file.
copy_modules() {
    for name; do
        file=$(find "$source" -name "$name.ko" -o -name "$name.ko.xz")
        if [ -z "$file" ] || [ -e "$destination/$name.ko" ]; then continue; fi
        case $file in
        *.xz) busybox xzcat "$file" ;;
        *) cat "$file" ;;
        esac >"$destination/$name.ko"
        # shellcheck disable=SC2046 # One argument for each dependency.
        copy_modules $(strings "$destination/$name.ko" | sed -n 's/^depends=//p' | tr , ' ')
    done
}

unpack_package() {
    dpkg --extract "$work"/*.deb "$work/package"
    source=$(find "$work/package" -path '*/lib/modules/*' -prune)
    destination=$work/kernel/root/lib/modules/${source##*/}
    mkdir -p "$destination"
    # shellcheck disable=SC2086 # One argument for each module.
    copy_modules $modules
    busybox depmod -b "$work/kernel/root" "${source##*/}"
    mv "$work"/package/boot/vmlinuz-* "$work/kernel/vmlinuz"
    mv "$work/kernel" "$kernel"
}

# Concurrent tests share the cache and apt's lists.
exec 9<"$cache"
flock 9
if [ ! -d "$kernel" ]; then
    work=$(mktemp -d "$cache/download.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    if ! download_package && ! { apt-get -qq update && download_package; }; then
        echo "apt has no Debian kernel $series: this test needs Debian 12" >&2
        exit 1
    fi >&2
    unpack_package >&2
fi
echo "$kernel"
