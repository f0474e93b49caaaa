# Builds, tests, signs and promotes the node images that the channel or a cloud lacks.
# Each day it also prunes and scans what is published, as far as the catalog asks.
# Written by `nodekiln init --ci github`. Its variables and secrets:
# https://github.com/nodekiln/nodekiln/blob/main/docs/guides/ci.md
#
# This file's path is part of the identity that signs. Renaming it is like changing a key.
#
# A step or setting marked &name is used again wherever *name stands.
name: node-images

on:
  push:
    branches: [main, master]
  schedule:
    - cron: "47 4 * * *"
  workflow_dispatch:
    inputs:
      revoke:
        description: In place of building, revoke this image (a name or a SHA-256)
      reason:
        description: Why it is revoked
      undo:
        description: Take the revocation back
        type: boolean
      force:
        description: Deactivate it also in a cloud where it is in use
        type: boolean
      reinstate:
        description: In place of revoking, build this revoked image (a name) again, now that its inputs are corrected
      rollback:
        description: Promote also a build that was superseded, after the catalog or the lock was reverted
        type: boolean

permissions:
  contents: read

# A revocation does not wait for builds.
concurrency:
  group: node-images-${{ github.ref }}-${{ inputs.revoke }}
  cancel-in-progress: false

env:
  CATALOG: "versions.yaml"
  NODEKILN_MIRROR: ${{ vars.NODEKILN_MIRROR }}
  NODEKILN_OS_ARCHIVE: ${{ vars.NODEKILN_OS_ARCHIVE }}
  NODEKILN_OS_SNAPSHOT: ${{ vars.NODEKILN_OS_SNAPSHOT }}
  NODEKILN_CA_FILE: ${{ vars.NODEKILN_CA_FILE }}
  CHANNEL: ${{ vars.NODEKILN_CHANNEL }}
  CLOUDS: ${{ vars.NODEKILN_CLOUDS }}
  AWS_ENDPOINT_URL: ${{ vars.AWS_ENDPOINT_URL }}
  AWS_REGION: ${{ vars.AWS_REGION }}

defaults:
  run:
    shell: bash

jobs:
  # Later jobs take the program by its artifact's ID, which no other upload can have.
  tool:
    if: github.ref_name == github.event.repository.default_branch && (vars.NODEKILN_CHANNEL || vars.NODEKILN_CLOUDS)
    runs-on: &runner ${{ vars.NODEKILN_RUNS_ON || 'ubuntu-24.04' }}
    timeout-minutes: 20
    outputs:
      id: ${{ steps.upload.outputs.artifact-id }}
    steps:
      - &checkout
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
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
      - id: upload
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: nodekiln-${{ github.run_attempt }}
          path: ${{ runner.temp }}/bin/nodekiln
          retention-days: 3

  plan:
    needs: tool
    if: ${{ !inputs.revoke }}
    runs-on: *runner
    timeout-minutes: 15
    environment: node-images
    env: &stores
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      CLOUDS_YAML: ${{ secrets.CLOUDS_YAML }}
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      in_cloud: ${{ steps.plan.outputs.in_cloud }}
    steps:
      - *checkout
      - &program
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.tool.outputs.id }}
          path: ${{ runner.temp }}/bin
      - &path
        name: Put nodekiln on the path
        run: chmod +x "$RUNNER_TEMP/bin/nodekiln" && echo "$RUNNER_TEMP/bin" >>"$GITHUB_PATH"
      - id: plan
        name: Find the missing images
        env:
          REINSTATE: ${{ inputs.reinstate }}
          SMOKE_CLOUD: ${{ vars.NODEKILN_SMOKE_CLOUD }}
          NOVA_FLAGS: ${{ vars.NODEKILN_NOVA_FLAGS }}
          CAPO_FLAGS: ${{ vars.NODEKILN_CAPO_FLAGS }}
        # The last job needs room for all of them. The next run takes any others.
        run: |
          (umask 077 && printenv CLOUDS_YAML >clouds.yaml)
          read -ra clouds <<<"${CLOUDS//[[:space:]]/ }"
          places=(${CHANNEL:+"--channel=$CHANNEL"} "${clouds[@]/#/--cloud=}")
          matrix=$(nodekiln plan --catalog "$CATALOG" --matrix --max-images 16 "${places[@]}" ${REINSTATE:+"--reinstate=$REINSTATE"})
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"
          echo "in_cloud=$(jq -c '.include |= map(select(.in_cloud))' <<<"$matrix")" >>"$GITHUB_OUTPUT"
          lacks() { echo "::error::The catalog's smoke_runners has $runner, so set the variable $1."; exit 1; }
          for runner in $(jq -r '.include[].in_cloud // empty' <<<"$matrix"); do
            [[ $SMOKE_CLOUD$CLOUDS ]] || lacks "NODEKILN_SMOKE_CLOUD to the cloud that tests"
            flags=${runner^^}_FLAGS
            [[ ${!flags} ]] || lacks "NODEKILN_$flags to its flags (see nodekiln smoke --help)"
          done
      - &forget
        name: Remove the secrets' files
        if: always()
        run: rm -f clouds.yaml cosign.key management.kubeconfig

  # This job runs the catalog's hooks. Give it no secret, environment or id-token.
  build:
    name: build ${{ matrix.name }}
    needs: [tool, plan]
    if: needs.plan.outputs.matrix != '{"include":[]}'
    runs-on: *runner
    timeout-minutes: 60
    strategy: &each-image
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    env:
      IMAGE: ${{ matrix.name }}
    steps:
      - *checkout
      - *program
      - *path
      - name: Prepare the runner
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            debian-archive-keyring dosfstools e2fsprogs fdisk mmdebstrap mtools qemu-utils ubuntu-keyring uidmap zstd
          sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
          grep -q "^$USER:" /etc/subuid || sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 "$USER"
      # Restoring a cache can write any file, so no other job restores one.
      - uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/cache
          key: nodekiln-${{ matrix.cache }}
      - name: Build
        run: nodekiln build --catalog "$CATALOG" --cache "$RUNNER_TEMP/cache" "$IMAGE"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: built-${{ matrix.name }}
          path: out
          compression-level: 0
          overwrite: true
          retention-days: 3
      - &logs
        name: Keep the logs
        if: failure() || cancelled()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: logs-${{ github.job }}-${{ matrix.name }}-${{ github.run_attempt }}
          path: |
            out/*/logs
            out/*/smoke.*
            out/*/scan.json
          retention-days: 30

  # A job can upload an artifact of any name. So the names of test results get
  # a part that is drawn only when every build job has ended.
  fence:
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.build.result != 'skipped' }}
    runs-on: *runner
    timeout-minutes: 5
    permissions: {}
    outputs:
      label: ${{ steps.draw.outputs.label }}
    steps:
      - id: draw
        name: Draw a label
        run: |
          label=$(openssl rand -hex 16)
          echo "label=$label" >>"$GITHUB_OUTPUT"

  # This job boots what the hooks have made. It has no secret, environment or id-token either.
  smoke:
    name: smoke ${{ matrix.name }}
    needs: [tool, plan, fence]
    if: ${{ !cancelled() && needs.fence.result == 'success' }}
    runs-on: *runner
    timeout-minutes: 150
    strategy: *each-image
    env:
      IMAGE: ${{ matrix.name }}
      OLDER: ${{ matrix.older }}
      CHANNEL: ${{ vars.NODEKILN_CHANNEL_URL || vars.NODEKILN_CHANNEL }}
      IDENTITY: ${{ github.server_url }}/${{ github.workflow_ref }}
      ISSUER: ${{ vars.NODEKILN_OIDC_ISSUER || 'https://token.actions.githubusercontent.com' }}
    steps:
      - *checkout
      - *program
      - *path
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: built-${{ matrix.name }}
          path: ${{ runner.temp }}/built
      - if: matrix.older
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: built-${{ matrix.older }}
          path: ${{ runner.temp }}/built
      - name: Take the disk, and check its record against the catalog
        run: nodekiln receive --catalog "$CATALOG" "$RUNNER_TEMP/built" "$IMAGE" ${OLDER:+"$OLDER"}
      - &asks
        id: asks
        name: See whether the catalog asks for a scan
        run: |
          scan=$(nodekiln plan --catalog "$CATALOG" ${IMAGE:+"$IMAGE"} --json | jq 'any(.images[]; .scan)')
          echo "scan=$scan" >>"$GITHUB_OUTPUT"
      - &grype
        name: Install grype
        if: steps.asks.outputs.scan == 'true'
        env:
          # A release's files can be replaced, so its digest stands here. Change the two together.
          VERSION: 0.110.0
          SHA256: aaa98d27d2d7efd9317c6a1ad6d9b15f3e65bab320e7d03bde41e251387bb71c
        # The keyrings are for asking the OS's archives whether they have a fix.
        run: |
          cd "$RUNNER_TEMP"
          curl -fsSL --retry 3 --max-time 300 -o grype.tar.gz "https://github.com/anchore/grype/releases/download/v$VERSION/grype_${VERSION}_linux_amd64.tar.gz"
          sha256sum --check <<<"$SHA256  grype.tar.gz"
          tar -xzf grype.tar.gz -C bin grype
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends debian-archive-keyring ubuntu-keyring
      - name: Scan it
        if: steps.asks.outputs.scan == 'true'
        env:
          GITHUB_TOKEN: ${{ github.token }} # the checkout's, which can only read; it finds upstream's patches
        run: nodekiln scan --catalog "$CATALOG" "$IMAGE"
      - name: Prepare the runner
        if: ${{ !matrix.no_qemu }}
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends e2fsprogs fdisk ovmf qemu-system-x86 qemu-utils seabios xorriso
          echo 'KERNEL=="kvm", MODE="0666"' | sudo tee /etc/udev/rules.d/99-kvm.rules
          sudo udevadm control --reload-rules
          [ ! -e /dev/kvm ] || sudo udevadm trigger --settle --name-match=kvm
      - name: Boot it into a cluster
        if: ${{ !matrix.no_qemu }}
        # The suite upgrade may take its older image from the channel.
        run: nodekiln smoke --catalog "$CATALOG" "$IMAGE" ${CHANNEL:+--channel "$CHANNEL" --certificate-identity "$IDENTITY" --certificate-oidc-issuer "$ISSUER"}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ matrix.in_cloud && 'received' || 'tested' }}-${{ needs.fence.outputs.label }}-${{ matrix.name }}
          path: out/*${{ matrix.name }} # the * keeps the folder's name in the artifact
          compression-level: 0
          overwrite: true
          retention-days: 3
      - &summary
        name: Write the summary
        if: ${{ !cancelled() }}
        run: nodekiln summary --catalog "$CATALOG" "$IMAGE" >>"$GITHUB_STEP_SUMMARY"
      - *logs

  # This job is for a catalog whose smoke_runners has nova or capo. It reaches a cloud, but cannot sign.
  cloud:
    name: ${{ matrix.in_cloud }} ${{ matrix.name }}
    needs: [tool, plan, fence, smoke]
    if: ${{ !cancelled() && needs.fence.result == 'success' && needs.plan.outputs.in_cloud != '{"include":[]}' }}
    runs-on: ${{ vars.NODEKILN_SMOKE_RUNS_ON || vars.NODEKILN_RUNS_ON || 'ubuntu-24.04' }}
    timeout-minutes: 150
    strategy:
      fail-fast: false
      max-parallel: 1 # for the project's quota
      matrix: ${{ fromJSON(needs.plan.outputs.in_cloud) }}
    environment: node-images
    env:
      IMAGE: ${{ matrix.name }}
    steps:
      - *checkout
      - *program
      - *path
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: received-${{ needs.fence.outputs.label }}-${{ matrix.name }}
          path: out
      - name: Prepare the runner
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends e2fsprogs fdisk qemu-utils
      - name: Boot it in the cloud
        env:
          RUNNERS: ${{ matrix.in_cloud }}
          SMOKE_CLOUD: ${{ vars.NODEKILN_SMOKE_CLOUD }}
          NOVA_FLAGS: ${{ vars.NODEKILN_NOVA_FLAGS }}
          CAPO_FLAGS: ${{ vars.NODEKILN_CAPO_FLAGS }}
          CLOUDS_YAML: ${{ secrets.SMOKE_CLOUDS_YAML || secrets.CLOUDS_YAML }}
          MANAGEMENT_KUBECONFIG: ${{ secrets.MANAGEMENT_KUBECONFIG }}
          CLUSTER_VARIABLES: ${{ secrets.CLUSTER_VARIABLES }}
        run: |
          (umask 077 && printenv CLOUDS_YAML >clouds.yaml && printenv MANAGEMENT_KUBECONFIG >management.kubeconfig)
          while IFS= read -r line; do [[ $line != *=* ]] || export "${line%$'\r'}"; done <<<"$CLUSTER_VARIABLES"
          read -r cloud _ <<<"$SMOKE_CLOUD ${CLOUDS//[[:space:]]/ }"
          for runner in $RUNNERS; do
            variable=${runner^^}_FLAGS
            read -ra flags <<<"${!variable//[[:space:]]/ }"
            [[ $runner != capo ]] || flags+=(--kubeconfig management.kubeconfig)
            nodekiln smoke --catalog "$CATALOG" "$IMAGE" --runner "$runner" --smoke-cloud "$cloud" "${flags[@]}"
          done
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: tested-${{ needs.fence.outputs.label }}-${{ matrix.name }}
          path: out/*${{ matrix.name }}
          compression-level: 0
          overwrite: true
          retention-days: 3
      - *summary
      - *logs
      - *forget

  # It takes what has passed, whatever else has failed, and opens no artifact of a build job.
  promote:
    needs: [tool, fence, smoke, cloud]
    if: ${{ !cancelled() && needs.tool.result == 'success' && !inputs.revoke }}
    runs-on: *runner
    timeout-minutes: 180
    permissions: &signs {contents: read, id-token: write}
    environment: node-images
    env: *stores
    steps:
      - *checkout
      - *program
      - *path
      - &files
        name: Write the secrets that are read from files
        run: (umask 077 && printenv CLOUDS_YAML >clouds.yaml)
      - if: needs.fence.result == 'success'
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: tested-${{ needs.fence.outputs.label }}-*
          merge-multiple: true
          path: out
      - name: Sign, upload and promote
        if: hashFiles('out/*/smoke.json')
        env:
          VISIBILITY: ${{ vars.NODEKILN_VISIBILITY }}
          ROLLBACK: ${{ inputs.rollback || 'false' }}
        run: |
          read -ra clouds <<<"${CLOUDS//[[:space:]]/ }"
          places=(${CHANNEL:+"--channel=$CHANNEL"} "${clouds[@]/#/--cloud=}")
          folders=(out/*)
          images=(--catalog "$CATALOG" "${folders[@]#out/}")
          failed=0
          nodekiln sign "${images[@]}" --keyless || failed=1
          nodekiln publish "${images[@]}" "${places[@]}" || failed=1
          nodekiln promote "${images[@]}" "${places[@]}" --rollback="$ROLLBACK" ${VISIBILITY:+--visibility "$VISIBILITY"} --keyless || failed=1
          exit "$failed"
      - name: Renew the index
        if: ${{ !cancelled() && github.event_name != 'push' && vars.NODEKILN_CHANNEL }}
        run: nodekiln renew --channel "$CHANNEL" --keyless
      - name: Write the summary
        if: ${{ !cancelled() }}
        run: |
          read -ra clouds <<<"${CLOUDS//[[:space:]]/ }"
          places=(${CHANNEL:+"--channel=$CHANNEL"} "${clouds[@]/#/--cloud=}")
          nodekiln summary --catalog "$CATALOG" "${places[@]}" >>"$GITHUB_STEP_SUMMARY"
      - *forget

  # It does nothing for a catalog with no retention. A name that it retires is not built again.
  prune:
    needs: [tool, promote]
    if: ${{ !cancelled() && needs.promote.result == 'success' && github.event_name != 'push' }}
    runs-on: *runner
    timeout-minutes: 60
    permissions: *signs
    environment: node-images
    env: *stores
    steps:
      - *checkout
      - *program
      - *path
      - *files
      - name: Prune by the catalog's retention
        env:
          PRUNE_KUBECONFIG: ${{ secrets.PRUNE_KUBECONFIG }}
          FLAGS: ${{ vars.NODEKILN_PRUNE_FLAGS }}
        # Only the management cluster knows a template with no machines. Without it, nothing is confirmed for a cloud.
        run: |
          read -ra clouds <<<"${CLOUDS//[[:space:]]/ }"
          places=(${CHANNEL:+"--channel=$CHANNEL"} "${clouds[@]/#/--cloud=}")
          read -ra flags <<<"${FLAGS//[[:space:]]/ }"
          if ((${#clouds[@]} == 0)); then
            flags+=(--yes)
          elif [[ $PRUNE_KUBECONFIG ]]; then
            (umask 077 && printenv PRUNE_KUBECONFIG >management.kubeconfig)
            flags+=(--yes --kubeconfig management.kubeconfig)
          fi
          nodekiln prune --catalog "$CATALOG" --if-asked "${places[@]}" "${flags[@]}" ${CHANNEL:+--keyless}
      - *forget

  # It judges what is listed after this run, whatever else has failed, and fails while the site could mend a finding.
  # Only a channel keeps the SBOMs.
  scan:
    needs: [tool, promote, prune]
    if: ${{ !cancelled() && needs.promote.result != 'skipped' && github.event_name != 'push' && vars.NODEKILN_CHANNEL }}
    runs-on: *runner
    timeout-minutes: 60
    permissions: *signs
    environment: node-images
    env: *stores
    steps:
      - *checkout
      - *program
      - *path
      - *asks
      - *grype
      - *files
      - name: Scan what is published
        if: steps.asks.outputs.scan == 'true'
        env:
          GITHUB_TOKEN: ${{ github.token }}
        # The summary has the errors too, and is indented so that an advisory's text stays text.
        run: |
          read -ra clouds <<<"${CLOUDS//[[:space:]]/ }"
          places=(${CHANNEL:+"--channel=$CHANNEL"} "${clouds[@]/#/--cloud=}")
          nodekiln scan --catalog "$CATALOG" "${places[@]}" --record --keyless 2>&1 | sed 's/\r//g; s/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - *forget

  revoke:
    needs: tool
    if: inputs.revoke
    runs-on: *runner
    timeout-minutes: 30
    permissions: *signs
    environment: node-images
    env: *stores
    steps:
      - *checkout
      - *program
      - *path
      - *files
      - name: Revoke
        env:
          IMAGE: ${{ inputs.revoke }}
          REASON: ${{ inputs.reason }}
          UNDO: ${{ inputs.undo }}
          FORCE: ${{ inputs.force || 'false' }}
        run: |
          read -ra clouds <<<"${CLOUDS//[[:space:]]/ }"
          places=(${CHANNEL:+"--channel=$CHANNEL"} "${clouds[@]/#/--cloud=}")
          nodekiln revoke "${places[@]}" --reason="$REASON" --undo="$UNDO" --force="$FORCE" ${CHANNEL:+--keyless} -- "$IMAGE"
      - *forget
