export CGO_ENABLED := 0

RELEASE := $(shell sed -n 's/^appVersion: //p' install/chart/Chart.yaml)
# The commit, and no tag: two clones may have different ones.
VERSION ?= $(RELEASE)$(addprefix +,$(shell git describe --always --dirty --abbrev=12 --exclude='*' 2>/dev/null))
PROGRAMS := ./plugins/latch ./daemon/cmd/latchd ./daemon/cmd/latchctl ./daemon/cmd/latch-hub ./install/cmd/latch-install
LDFLAGS := -s -w -X main.version=$(VERSION)
# gRPC's tracing page uses templates, which make the linker keep every method: 5 MiB of latchd.
TAGS := -tags grpcnotrace

.PHONY: build demo test generate vet lint

build:
	go build $(TAGS) -ldflags '$(LDFLAGS)' -o bin/ $(PROGRAMS)

demo:
	@go run ./conformance/demo

test:
	go test -count=1 -timeout 20m ./...

# baseline.binpb follows the protos, through changes that break no client. A release's copy never changes.
generate:
	for baseline in api/baseline*.binpb; do buf breaking --against $$baseline || exit; done
	buf build --exclude-source-info --output api/baseline.binpb
	buf generate
	go generate ./...

# Some tests are built only for a cluster (e2e), or only inside a virtual machine (guest).
vet:
	go build ./...
	go vet -tags e2e ./...
	go vet -tags guest ./conformance/packets ./daemon/internal/node/datapath
	go vet -C conformance/upstream ./...
	go vet -C conformance/neighbours ./...

# Under -trimpath a shared cache answers with another checkout's files, and misses their exclusions if they are gone.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.cache/lint
lint:
	buf lint
	golangci-lint run --build-tags e2e
	golangci-lint run --build-tags guest ./conformance/packets/... ./daemon/internal/node/datapath/...
	cd conformance/upstream && golangci-lint run
	cd conformance/neighbours && golangci-lint run

.PHONY: race-build test-race

RACE := $(CURDIR)/.cache/race
# The pure packages start no goroutine, nor do the datapath's property tests.
RACE_UNITS = $$(go list ./daemon/... ./install/... ./plugins/... | grep -vE '/(analyze|model|compile|policy)$$')
# What keeps most of the daemon busy at once. The test that is left out caps its memory.
RACE_SUITES ?= -skip PastTheLimits ./conformance/admin ./conformance/faults
RACE_NAMES ?= -run 'FirstSYNAfter|OutlivesTheTTL|OutlastTheDaemon' ./conformance/clusterpolicy

# Compiles the tests too, which CI does while it waits for other suites.
race-build:
	CGO_ENABLED=1 go build -race -o '$(RACE)/' ./daemon/cmd/latchd
	CGO_ENABLED=1 go list -race -export -deps -test $(RACE_UNITS) >/dev/null

# Needs gcc. Tests kill daemons, so one that a race has ended could go unnoticed; its report cannot.
test-race: race-build
	CGO_ENABLED=1 go test -race -count=1 -timeout 20m -skip 'KernelAgree|DirectTableChanges|FuzzPacket' $(RACE_UNITS)
	rm -f '$(RACE)'/report.*
	export LATCH_LATCHD='$(RACE)/latchd' GORACE='halt_on_error=1 atexit_sleep_ms=0 log_path=$(RACE)/report'; \
		go test -count=1 -timeout 20m $(RACE_SUITES) && go test -count=1 $(RACE_NAMES); \
		status=$$?; ! cat '$(RACE)'/report.* 2>/dev/null && exit $$status

.PHONY: test-kernels soak fuzz bench

# KERNELS=5.10 picks kernels, PKGS=./some/package and RUN=Pattern pick tests, V=1 prints each.
test-kernels:
	go run ./conformance/kernels $(if $(KERNELS),-kernels '$(KERNELS)') $(if $(RUN),-run '$(RUN)') $(if $(V),-v) $(PKGS)

soak:
	go test -count=1 -timeout 60m -v -run '^TestSoak$$' ./conformance/packets -soak.full $(if $(SEED),-soak.seed $(SEED))

# Each target runs for FUZZTIME. RUN=Pattern picks targets. An input that fails is left in its package's testdata.
FUZZTIME ?= 3m
fuzz:
	@status=0; for target in $$(grep -roE --include='*_test.go' '^func Fuzz\w+' * | sed 's/:func /:/' | grep -E '$(RUN)'); do \
		echo "$$target"; \
		go test "./$$(dirname $$target)" -run '^$$' -fuzz "^$${target#*:}$$" -fuzztime '$(FUZZTIME)' -fuzzminimizetime 20x $(FUZZFLAGS) || status=1; \
	done; exit $$status

# Needs iptables, ipset and nft. ONLY=part,part picks parts of the table, and CHART=FILE draws the chart.
bench: tools
	@go run ./conformance/bench $(BENCHFLAGS) $(if $(ONLY),-only '$(ONLY)') $(if $(CHART),-chart '$(CHART)')

.PHONY: dist programs image chart manifests

IMAGE ?= localhost/latch:$(RELEASE)
ARCHES ?= amd64 arm64
HELM ?= PATH="$$PATH:$(CURDIR)/.cache/tools/bin" helm
ARCHIVES := $(foreach arch,$(ARCHES),latch-$(RELEASE)-linux-$(arch).tar.gz)

# No byte of a release may depend on where, when or by whom it is built.
TAR := tar --create --format=ustar --sort=name --mtime=2000-01-01T00:00Z --owner=0 --group=0 --numeric-owner --mode=a=rX,u+w \
	--use-compress-program='gzip --no-name'

dist: image chart
	for arch in $(ARCHES); do \
		$(TAR) --file dist/latch-$(RELEASE)-linux-$$arch.tar.gz --transform 's,^\(bpf/\)\?,latch-$(RELEASE)/,' \
			LICENSE bpf/LICENSE.GPL-2.0 -C dist/$$arch $(notdir $(PROGRAMS)) licenses || exit; \
	done
	cd dist && sha256sum $(ARCHIVES) latch-$(RELEASE).tgz latch.tar > SHA256SUMS

programs:
	for arch in $(ARCHES); do \
		export GOOS=linux GOARCH=$$arch GOAMD64=v1 GOARM64=v8.0; \
		install/licenses.sh dist/$$arch/licenses $(TAGS) $(PROGRAMS) && \
			go build $(TAGS) -trimpath -buildvcs=false -ldflags '$(LDFLAGS)' -o dist/$$arch/ $(PROGRAMS) || exit; \
	done

# PUSH=1 pushes IMAGE instead of writing dist/latch.tar.
image: programs
	go run ./install/cmd/latch-image --name '$(IMAGE)' $(if $(PUSH),--push,--output dist/latch.tar) $(foreach arch,$(ARCHES),$(arch)=dist/$(arch))

# The CRD comes from the module whose Go types latchd is built with. `helm package` would record the time.
chart:
	go mod download sigs.k8s.io/network-policy-api
	install -D -m 644 "$$(go list -m -f '{{.Dir}}' sigs.k8s.io/network-policy-api)"/config/crd/experimental/*_clusternetworkpolicies.yaml \
		install/chart/files/clusternetworkpolicies.yaml
	mkdir -p dist
	$(TAR) --file dist/latch-$(RELEASE).tgz --transform 's,^chart,latch,' -C install chart

# SET='preset=k3s,image.repository=...' sets chart values, and MANIFESTS the directory to write.
# The CRD is apart, since deleting it with latch.yaml would delete users' policies.
MANIFESTS ?= install/manifests
RENDER = $(HELM) template latch install/chart --namespace kube-system --kube-version 1.30.0 $(if $(SET),--set '$(SET)')
manifests:
	mkdir -p $(MANIFESTS)
	$(RENDER) --no-hooks --set latchNetworkPolicy.installCRD=false > $(MANIFESTS)/latch.yaml
	$(RENDER) --show-only templates/latchnetworkpolicy.yaml > $(MANIFESTS)/latch-crd.yaml
	$(RENDER) --show-only templates/remove.yaml > $(MANIFESTS)/latch-remove.yaml

# The tests that need more than Go and root.
E2E := e2e-alerts e2e-apiserver e2e-bench e2e-chart e2e-cluster e2e-dns e2e-hostport e2e-page e2e-primaries e2e-release
E2E_TEST := go test -tags e2e -count=1 -timeout 30m
.PHONY: tools neighbours e2e $(E2E) conformance conformance-slice

# The logs of a lab whose suite fails are copied here.
export LATCH_LAB_LOGS ?= $(CURDIR)/.cache/lab-logs
STARTS ?= 20

tools:
	conformance/tools.sh

# Other projects' programs. A lab builds those that it needs, but CI does so while it waits for other suites.
neighbours:
	go build -C conformance/neighbours $(TAGS) -ldflags '-s -w' -o '$(CURDIR)/.cache/clusterlab/' ./... tool

e2e: $(E2E)

# What CI has time for. The alerts come last, when nothing else is being compiled.
.PHONY: e2e-slice
e2e-slice: e2e-chart e2e-apiserver e2e-bench e2e-dns e2e-hostport e2e-page e2e-release
	$(MAKE) behind-flannel-vxlan behind-aws-ipv4 behind-aws-ipv6 STARTS=4 CASES='$(TWO_CASES)' ON_FLANNEL=
	$(E2E_TEST) -v ./conformance/cluster -run 'Tenant|AfterWait|Walkthrough' -starts 4
	$(E2E_TEST) -v ./conformance/cluster/lifecycle -run RenderedManifest
	$(MAKE) e2e-alerts

e2e-alerts: tools
	$(E2E_TEST) ./conformance/alerts

e2e-apiserver: tools
	$(E2E_TEST) ./conformance/apiserver

# Only that the benchmarks work.
e2e-bench:
	$(MAKE) bench BENCHFLAGS=-quick

e2e-chart: tools
	$(E2E_TEST) ./install

e2e-cluster: tools
	$(E2E_TEST) ./conformance/internal/clusterlab
	$(E2E_TEST) -v -skip OnFlannel ./conformance/cluster -starts $(STARTS)
	$(E2E_TEST) -v ./conformance/cluster/lifecycle -skip MoveFromKubeRouter

.PHONY: kube-router
kube-router: tools
	$(E2E_TEST) -v ./conformance/cluster/lifecycle -run MoveFromKubeRouter

# Needs dnsmasq.
e2e-dns:
	$(E2E_TEST) -run Dnsmasq ./conformance/clusterpolicy

# Needs iptables.
e2e-hostport:
	$(E2E_TEST) -run HostPorts ./conformance/cni
	$(E2E_TEST) -run LegacyIptables ./conformance/primaries

# Needs chromium. SCREENSHOTS=/some/directory keeps pictures of the page; docs/matrix.png is its pair.png.
e2e-page:
	$(E2E_TEST) -run 'Page|Click' ./daemon/internal/cli/analyze $(if $(SCREENSHOTS),-screenshots '$(SCREENSHOTS)')

PRIMARIES ?= flannel-vxlan flannel-host-gw aws-ipv4 aws-ipv6
# Which cases of the outside suites' slice run behind each. Empty means none.
CASES ?= .
TWO_CASES := Cyclonus/ip/0(13|19)
ON_FLANNEL ?= |OnFlannel
.PHONY: primaries reboots in-lab

primaries:
	$(MAKE) $(PRIMARIES:%=behind-%) STARTS=100

e2e-primaries:
	$(MAKE) behind-flannel-vxlan STARTS=4
	$(MAKE) behind-aws-ipv4 behind-aws-ipv6 STARTS=4 CASES='$(TWO_CASES)'

behind-%: tools
	LATCH_PRIMARY=$* go run ./conformance/cmd/clusterlab up --without-latch -- $(MAKE) in-lab

# The first suite installs the chart.
in-lab:
	$(E2E_TEST) -v ./conformance/cluster/primary
	$(E2E_TEST) -v -run 'NewPods$(if $(filter flannel-vxlan,$(LATCH_PRIMARY)),$(ON_FLANNEL))' ./conformance/cluster -starts $(STARTS)
	$(if $(CASES),go test -C conformance/upstream -count=1 -timeout 30m -parallel 2 -v -slice -run '$(CASES)')

REBOOTS ?= 20
reboots: tools
	LATCH_PRIMARY=$${LATCH_PRIMARY:-flannel-vxlan} $(E2E_TEST) -v -run RenderedManifest ./conformance/cluster/lifecycle -reboots $(REBOOTS)

# Builds the last commit. ARCHES=amd64 leaves out the cross build.
e2e-release: tools
	$(E2E_TEST) ./conformance/release -arches '$(ARCHES)'

# RESUME=1 leaves out the cases that the last run passed.
PROGRESS := $(CURDIR)/.cache/conformance-passed
conformance: tools
	mkdir -p .cache
	$(if $(RESUME),,rm -f '$(PROGRESS)')
	go test -C conformance/upstream -count=1 -timeout 3h -parallel 2 -v -progress '$(PROGRESS)'

conformance-slice: tools
	go test -C conformance/upstream -count=1 -timeout 30m -parallel 2 -v -slice
