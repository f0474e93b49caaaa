# Publishes nodekiln itself: binaries, the .deb, the container image and the Packer plugin.
name: ship

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}

jobs:
  test:
    uses: ./.github/workflows/test.yml
    with:
      part: package
    permissions:
      contents: read

  ship:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # for the notes, which list the commits since the last tag
          persist-credentials: false

      - uses: actions/setup-go@b7ad1dad31e06c5925ef5d2fc7ad053ef454303e # v7.0.0
        with:
          go-version-file: go.mod
          cache: false # nothing that another workflow wrote goes into a release

      - run: make ship
        env:
          GITHUB_TOKEN: ${{ github.token }}

      - name: Push the container image
        env:
          TOKEN: ${{ github.token }}
        run: |
          printenv TOKEN | skopeo login --username "$GITHUB_ACTOR" --password-stdin ghcr.io
          archive=(dist/*.oci.tar)
          tags=("$GITHUB_REF_NAME")
          [[ $GITHUB_REF_NAME == *-* ]] || tags+=(latest)
          for tag in "${tags[@]}"; do
            skopeo copy "oci-archive:${archive[0]}" "docker://ghcr.io/nodekiln/nodekiln:$tag"
          done
