# Keeps one pull request open with new patches of Kubernetes and its components, and the OS's security fixes.
# Written by `nodekiln init --ci github`. Its variables and secrets:
# https://github.com/nodekiln/nodekiln/blob/main/docs/guides/ci.md
name: node-images-update

on:
  # Before node-images, whose daily run builds a merge that started no workflow.
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: node-images-update
  cancel-in-progress: false

env:
  CATALOG: "versions.yaml"
  NODEKILN_MIRROR: ${{ vars.NODEKILN_MIRROR }}
  NODEKILN_OS_ARCHIVE: ${{ vars.NODEKILN_OS_ARCHIVE }}
  NODEKILN_OS_SNAPSHOT: ${{ vars.NODEKILN_OS_SNAPSHOT }}
  NODEKILN_CA_FILE: ${{ vars.NODEKILN_CA_FILE }}

defaults:
  run:
    shell: bash

jobs:
  update:
    if: github.ref_name == github.event.repository.default_branch
    runs-on: ${{ vars.NODEKILN_RUNS_ON || 'ubuntu-24.04' }}
    timeout-minutes: 45
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-go@b7ad1dad31e06c5925ef5d2fc7ad053ef454303e # v7.0.0
        with:
          go-version: stable
          cache: false # a build job can write to any cache of this branch
      - name: Install nodekiln
        run: |
          CGO_ENABLED=0 GOBIN="$RUNNER_TEMP/bin" go install ./cmd/nodekiln
          echo "$RUNNER_TEMP/bin" >>"$GITHUB_PATH"
      - name: Prepare the runner
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends debian-archive-keyring e2fsprogs fdisk qemu-utils ubuntu-keyring
          sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
      - name: Open or update the pull request
        env:
          # What is done with github.token starts no workflow by itself.
          GITHUB_TOKEN: ${{ secrets.NODEKILN_PR_TOKEN || github.token }}
          FLAGS: ${{ vars.NODEKILN_UPDATE_FLAGS }}
        run: |
          read -ra flags <<<"${FLAGS//[[:space:]]/ }"
          nodekiln update --catalog "$CATALOG" --pull-request --refresh-os --components "${flags[@]}" --json | tee "$RUNNER_TEMP/update.json"
      - name: Merge it, once the branch's rules allow
        if: vars.NODEKILN_AUTO_MERGE == 'true'
        env:
          GH_TOKEN: ${{ secrets.NODEKILN_PR_TOKEN || github.token }}
        # With no files to change, a pull request that is still open proposes what is no longer wanted.
        run: |
          url=$(jq -r 'select(.files != []) | .pull_request | select(.action != "declined") | .url // empty' "$RUNNER_TEMP/update.json")
          [ -z "$url" ] || gh pr merge --auto --squash "$url"
