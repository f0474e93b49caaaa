SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := help
.NOTPARALLEL:

export NODEKILN_LAB_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nodekiln-lab
export PATH := $(NODEKILN_LAB_CACHE)/tools/bin:$(PATH)
# As in a release. One setting for the build, the linters and the tests also compiles each dependency once.
export CGO_ENABLED := 0
# The linter's cache holds paths, so what another checkout left in a shared one gives false findings here.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.lab/lint-cache

compile := GOGC=300 go build -o bin/nodekiln ./cmd/nodekiln
lab := go run ./test/lab/cmd/lab
e2e := NODEKILN_TEST_LOGS="$(CURDIR)/.lab/test-logs" go test -v -count=1 ./test/e2e
long := e2e,full
own-lab := export NODEKILN_TEST_LAB="$(CURDIR)/.lab/cloud" && trap '$(lab) down .lab/cloud' EXIT && \
	WITH="capi barbican" scripts/setup lab && WITH="capi barbican" $(lab) up .lab/cloud

.PHONY: help build demo test test-full test-setup lint unit fuzz bench package ship lab lab-down

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build bin/nodekiln
	$(compile)

demo: ## Take Kubernetes 1.34.3 from a catalog to a tested, signed image in a local Glance
	scripts/setup lab >&2 | $(compile)
	scripts/demo

test: test-setup lint unit ## Set up, lint, and run the unit and end-to-end tests
	$(e2e) -tags e2e -timeout 45m

parts := suites boots faults package cloud cilium
PART ?= suites
part = $(filter $(1) all,$(PART))

test-full: test-setup ## Run every smoke suite and its refusals; PART=boots, faults, package, cloud, cilium or all runs other long tests
	$(if $(call part,$(parts)),,$(error PART must be all, or one of: $(parts)))
	$(if $(call part,suites),$(e2e) -tags $(long) -timeout 90m -run '^TestSuites')
	$(if $(call part,boots),$(e2e) -tags $(long) -timeout 120m -run '^TestFull')
	$(if $(call part,faults),go test -tags full -timeout 60m ./...)
	$(if $(call part,package),$(MAKE) package && $(e2e) -tags $(long) -timeout 30m -run '^TestPackage')
	$(if $(call part,cloud),$(if $(NODEKILN_TEST_LAB),,$(own-lab) &&) $(e2e) -tags $(long) -timeout 240m -run '^TestCloud')
	$(if $(call part,cilium),scripts/setup cilium && $(lab) assemble cilium && $(e2e) -tags $(long) -timeout 60m -run '^TestCilium')

# The only step of a test run that downloads. The pipe carries nothing:
# it runs apt beside the compiler and, unlike &, lets Ctrl-C reach both.
test-setup:
	scripts/setup test >&2 | $(compile)
	$(lab) snapshot -- scripts/record-packages

lint: ## Run go vet and the linters
	scripts/setup test
	go vet -tags e2e,full ./...
	golangci-lint run ./...
	shellcheck .ci/run $(filter-out %.py,$(wildcard scripts/*)) builder/scripts/* examples/packer/*/*.sh
	actionlint .github/workflows/*.yml

unit: ## Run the tests that build no image
	go test -timeout 40m ./...

FUZZ ?= 20s

fuzz: ## Fuzz each parser in turn, for FUZZ=20s
	scripts/fuzz $(FUZZ)

bench: ## Compare with diskimage-builder, qemu-img, curl and openstack; BENCH=build, sync, channel or smoke runs one part
ifeq ($(BENCH),sync)
	scripts/setup bench-sync
else ifneq ($(BENCH),channel)
	scripts/setup bench
	$(lab) assemble
endif
	go run ./test/bench -only="$(BENCH)"

package: ## Build the binaries, the .deb, the container image and the Packer plugin into dist/
	scripts/setup package
	goreleaser release --snapshot --clean --timeout 60m
	scripts/container dist/nodekiln_*_amd64.deb

# For the workflow that a tag starts.
ship:
	scripts/setup package
	goreleaser release --clean --timeout 60m
	scripts/container dist/nodekiln_*_amd64.deb

lab: build ## Start Keystone, Glance and the mirror; WITH="barbican magnum compute capi" adds services
	scripts/setup lab
	$(lab) up .lab

lab-down: ## Stop them
	$(lab) down .lab
	$(lab) down .lab/cloud
