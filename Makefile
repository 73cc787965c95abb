export CGO_ENABLED := 0

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
LDFLAGS := -s -w -X main.version=$(VERSION)

.PHONY: build test generate lint

build:
	go build -ldflags '$(LDFLAGS)' -o bin/ ./plugins/latch ./daemon/cmd/...

test:
	go test -count=1 -timeout 20m ./...

generate:
	buf generate
	go generate ./...

lint:
	buf lint
	golangci-lint run

.PHONY: test-kernels soak

# KERNELS=5.10 picks kernels, PKGS=./some/package and RUN=Pattern pick tests, V=1 prints each.
test-kernels:
	go run ./conformance/kernels $(if $(KERNELS),-kernels '$(KERNELS)') $(if $(RUN),-run '$(RUN)') $(if $(V),-v) $(PKGS)

soak:
	go test -count=1 -timeout 60m -v -run '^TestSoak$$' ./conformance/packets -soak.full $(if $(SEED),-soak.seed $(SEED))
