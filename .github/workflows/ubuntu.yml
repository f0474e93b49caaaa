# The lab has no Ubuntu archive, so these images are built from upstream itself.
name: ubuntu

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}

jobs:
  smoke:
    name: ${{ matrix.variant }}, ${{ matrix.firmware }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        variant: [jammy, noble, resolute, jammy-site, noble-site, resolute-site]
        firmware: [bios, uefi]
    env:
      CATALOG: test/ubuntu/versions.yaml
      VARIANT: ${{ matrix.variant }}
      FIRMWARE: ${{ matrix.firmware }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false

      - uses: actions/setup-go@b7ad1dad31e06c5925ef5d2fc7ad053ef454303e # v7.0.0
        with:
          go-version-file: go.mod

      - name: Install what builds and boots an image
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            dosfstools e2fsprogs fdisk mmdebstrap mtools ubuntu-keyring uidmap xorriso zstd \
            ovmf qemu-system-x86 qemu-utils seabios

      - name: Allow KVM and unprivileged user namespaces
        run: |
          echo 'KERNEL=="kvm", MODE="0666"' | sudo tee /etc/udev/rules.d/99-kvm.rules
          sudo udevadm control --reload-rules
          [ ! -e /dev/kvm ] || sudo udevadm trigger --settle --name-match=kvm
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          grep -q "^$USER:" /etc/subuid || sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 "$USER"

      - run: make build
      - run: bin/nodekiln lock --catalog "$CATALOG" --variant "$VARIANT"
      - run: bin/nodekiln build --catalog "$CATALOG" --variant "$VARIANT"
      - run: bin/nodekiln smoke --catalog "$CATALOG" --variant "$VARIANT" --firmware "$FIRMWARE"

      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ matrix.variant }}-${{ matrix.firmware }}-${{ github.run_attempt }}
          path: |
            out/*/logs
            out/*/*.json
            out/*/*.xml
            test/ubuntu/versions.lock
          retention-days: 30
