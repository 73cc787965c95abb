export CGO_ENABLED := 0

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
LDFLAGS := -s -w -X main.version=$(VERSION)

.PHONY: build demo test generate vet lint

build:
	go build -ldflags '$(LDFLAGS)' -o bin/ ./plugins/latch ./daemon/cmd/... ./install/cmd/latch-install

demo:
	@go run ./conformance/demo

test:
	go test -count=1 -timeout 20m ./...

generate:
	buf generate
	go generate ./...

# Some tests are built only for a cluster (e2e), or only inside a virtual machine (guest).
vet:
	go build ./...
	go vet -tags e2e ./...
	go vet -tags guest ./conformance/packets ./daemon/internal/datapath
	go vet -C conformance/upstream ./...

lint:
	buf lint
	golangci-lint run --build-tags e2e
	golangci-lint run --build-tags guest ./conformance/packets/... ./daemon/internal/datapath/...
	cd conformance/upstream && golangci-lint run

.PHONY: test-kernels soak bench

# KERNELS=5.10 picks kernels, PKGS=./some/package and RUN=Pattern pick tests, V=1 prints each.
test-kernels:
	go run ./conformance/kernels $(if $(KERNELS),-kernels '$(KERNELS)') $(if $(RUN),-run '$(RUN)') $(if $(V),-v) $(PKGS)

soak:
	go test -count=1 -timeout 60m -v -run '^TestSoak$$' ./conformance/packets -soak.full $(if $(SEED),-soak.seed $(SEED))

# ONLY=part,part picks parts of the table.
bench: tools
	@go run ./conformance/bench $(if $(ONLY),-only '$(ONLY)')

.PHONY: image chart manifests

IMAGE ?= localhost/latch:$(shell sed -n 's/^appVersion: //p' install/chart/Chart.yaml)
ARCHES ?= amd64 arm64
# Without these the digest would depend on where the checkout is.
IMAGE_GOFLAGS ?= -trimpath -buildvcs=false
HELM ?= PATH="$$PATH:$(CURDIR)/.cache/tools/bin" helm

# PUSH=1 pushes IMAGE instead of writing dist/latch.tar.
image:
	for arch in $(ARCHES); do \
		GOOS=linux GOARCH=$$arch go build $(IMAGE_GOFLAGS) -ldflags '$(LDFLAGS)' -o dist/$$arch/ \
			./plugins/latch ./daemon/cmd/... ./install/cmd/latch-install || exit; \
	done
	go run ./install/cmd/latch-image --name '$(IMAGE)' $(if $(PUSH),--push,--output dist/latch.tar) $(foreach arch,$(ARCHES),$(arch)=dist/$(arch))

# The CRD comes from the module whose Go types latchd is built with.
chart:
	go mod download sigs.k8s.io/network-policy-api
	install -D -m 644 "$$(go list -m -f '{{.Dir}}' sigs.k8s.io/network-policy-api)"/config/crd/experimental/*_clusternetworkpolicies.yaml \
		install/chart/files/clusternetworkpolicies.yaml
	$(HELM) package --destination dist install/chart

# SET='preset=k3s,image.repository=...' sets chart values, and MANIFESTS the folder to write.
MANIFESTS ?= install/manifests
RENDER = $(HELM) template latch install/chart --namespace kube-system --kube-version 1.30.0 $(if $(SET),--set '$(SET)')
manifests:
	mkdir -p $(MANIFESTS)
	$(RENDER) --no-hooks > $(MANIFESTS)/latch.yaml
	$(RENDER) --show-only templates/remove.yaml > $(MANIFESTS)/latch-remove.yaml

# The tests that need more than Go and root.
E2E := e2e-apiserver e2e-chart e2e-cluster e2e-dns e2e-hostport e2e-page
E2E_TEST := go test -tags e2e -count=1 -timeout 30m
.PHONY: tools e2e $(E2E) conformance conformance-slice

# The logs of a lab whose suite fails are copied here.
export LATCH_LAB_LOGS ?= $(CURDIR)/.cache/lab-logs
STARTS ?= 20

tools:
	conformance/tools.sh

e2e: $(E2E)

e2e-apiserver: tools
	$(E2E_TEST) ./conformance/apiserver

e2e-chart: tools
	$(E2E_TEST) ./install

e2e-cluster: tools
	$(E2E_TEST) ./conformance/internal/clusterlab
	$(E2E_TEST) -v ./conformance/cluster -starts $(STARTS)
	$(E2E_TEST) -v ./conformance/cluster/lifecycle

# Needs dnsmasq.
e2e-dns:
	$(E2E_TEST) -run Dnsmasq ./conformance/clusterpolicy

# Needs iptables or nft.
e2e-hostport:
	$(E2E_TEST) -run HostPorts ./conformance/cni

# Needs chromium. SCREENSHOTS=/some/folder keeps pictures of the page; docs/matrix.png is its pair.png.
e2e-page:
	$(E2E_TEST) -run 'Page|Click' ./daemon/internal/analyze $(if $(SCREENSHOTS),-screenshots '$(SCREENSHOTS)')

# RESUME=1 leaves out the cases that the last run passed.
PROGRESS := $(CURDIR)/.cache/conformance-passed
conformance: tools
	mkdir -p .cache
	$(if $(RESUME),,rm -f '$(PROGRESS)')
	go test -C conformance/upstream -count=1 -timeout 3h -parallel 2 -v -progress '$(PROGRESS)'

conformance-slice: tools
	go test -C conformance/upstream -count=1 -timeout 30m -parallel 2 -v -slice
