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
