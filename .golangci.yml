version: "2"
run:
  build-tags: [e2e, full]
  allow-serial-runners: true
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, gocritic, lll, misspell, nilerr, noctx, revive, unconvert, usestdlibvars]
  exclusions:
    presets: [std-error-handling, common-false-positives]
    rules:
      # A test's table reads best with a case on each line, and a struct tag cannot be wrapped.
      - {linters: [lll], path: _test\.go$}
      - {linters: [lll], source: '`(json|yaml):"'}
  settings:
    lll: {line-length: 120, tab-width: 4}
    # Imports point one way:
    # cmd > cli > app > {build, check, trust, store, export} > input > disk > client > distro > image > base.
    # The five in braces do not import one another.
    depguard:
      rules:
        main:
          files: ["**/cmd/nodekiln/*.go"]
          list-mode: strict
          allow: [$gostd, github.com/nodekiln/nodekiln/internal/cli]
        cli:
          files: ["!**/internal/cli/**", "!**/cmd/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/cli$, desc: only main imports the command line}
        app:
          files: ["!**/internal/cli/**", "!**/internal/app/**", "!**/cmd/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/app/, desc: only the command line imports app}
        build:
          files: ["!**/internal/cli/**", "!**/internal/app/**", "!**/internal/build/**", "!**/builder/**", "!**/cmd/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/build/, desc: stages meet only in app}
            - {pkg: github.com/nodekiln/nodekiln/builder, desc: stages meet only in app}
        check:
          files: ["!**/internal/cli/**", "!**/internal/app/**", "!**/internal/check/**", "!**/cmd/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/check/, desc: stages meet only in app}
        runners:
          files: ["**/internal/check/smoke/*.go", "**/internal/check/smoke/runner/*.go", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/check/smoke/qemu, desc: the checks are handed their runner}
            - {pkg: github.com/nodekiln/nodekiln/internal/check/smoke/nova, desc: the checks are handed their runner}
            - {pkg: github.com/nodekiln/nodekiln/internal/check/smoke/capo, desc: the checks are handed their runner}
        trust:
          files: ["!**/internal/cli/**", "!**/internal/app/**", "!**/internal/trust/**", "!**/cmd/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/trust/, desc: stages meet only in app}
        store:
          files: ["!**/internal/cli/**", "!**/internal/app/**", "!**/internal/store/**", "!**/cmd/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/store/, desc: stages meet only in app}
        export:
          files: ["!**/internal/cli/**", "!**/internal/app/**", "!**/internal/export/**", "!**/cmd/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/export, desc: stages meet only in app}
        input:
          files: ["**/internal/disk/**", "**/internal/client/**", "**/internal/distro/**", "**/internal/image/**", "**/internal/base/**", "**/manifests/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/input/, desc: it is a layer above}
        disk:
          files: ["**/internal/client/**", "**/internal/distro/**", "**/internal/image/**", "**/internal/base/**", "**/manifests/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/disk/, desc: it is a layer above}
        client:
          files: ["**/internal/distro/**", "**/internal/image/**", "**/internal/base/**", "**/manifests/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/client/, desc: it is a layer above}
        distro:
          files: ["**/internal/image/**", "**/internal/base/**", "**/manifests/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/distro/, desc: it is a layer above}
        image:
          files: ["**/internal/base/**", "**/manifests/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/internal/image/, desc: it is a layer above}
        packer-sdk:
          files: ["!**/internal/cli/packerplugin/*.go"]
          deny:
            - {pkg: github.com/hashicorp/packer-plugin-sdk, desc: only the plugin links Packer's SDK}
        product:
          files: ["**/cmd/nodekiln/*.go", "**/internal/**", "**/builder/**", "**/manifests/**", "!$test"]
          deny:
            - {pkg: github.com/nodekiln/nodekiln/test, desc: the product knows nothing of the lab}
formatters:
  enable: [gofmt, goimports]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
