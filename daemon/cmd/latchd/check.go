package main

import (
	"errors"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// check refuses, before anything is touched, the values that would pass
// unnoticed or fail late. It drops the spaces after a list's commas.
func (o *options) check() error {
	for _, list := range [][]string{o.loop.RoutingNamespaces, o.outsidePolicy, o.netnsDirs, o.admin.flowVerdicts} {
		for i := range list {
			list[i] = strings.TrimSpace(list[i])
		}
	}
	for _, name := range o.loop.RoutingNamespaces {
		if len(validation.IsDNS1123Label(name)) > 0 {
			return fmt.Errorf("--routing-namespaces: %q is not the name of a namespace", name)
		}
	}
	for _, network := range o.outsidePolicy {
		namespace, name, _ := strings.Cut(network, "/")
		if len(validation.IsDNS1123Label(namespace)) > 0 || len(validation.IsDNS1123Subdomain(name)) > 0 {
			return fmt.Errorf("--networks-outside-policy: %q is not NAMESPACE/NAME", network)
		}
	}
	for _, dir := range o.netnsDirs {
		if !filepath.IsAbs(dir) {
			return fmt.Errorf("--netns-dirs: %q is not an absolute path", dir)
		}
	}
	if _, _, err := net.SplitHostPort(o.admin.metricsAddress); err != nil && o.admin.metricsAddress != "" {
		return fmt.Errorf("--metrics-address: %q is not HOST:PORT or :PORT", o.admin.metricsAddress)
	}
	if err := o.hub.Check(); err != nil {
		return fmt.Errorf("--hub: %w", err)
	}
	switch {
	case o.loop.Node == "":
		return errors.New("--node-name is required")
	case strings.ContainsFunc(o.loop.Node, unicode.IsSpace):
		return fmt.Errorf("--node-name: %q has white space, which no node's name has", o.loop.Node)
	case o.loop.CheckInterval <= 0 || o.sweepInterval <= 0:
		return errors.New("the check and sweep intervals must be above zero")
	case bits.OnesCount32(o.datapath.Mark) != 1:
		return fmt.Errorf("--packet-mark: %#x is not a single bit, such as 0x40", o.datapath.Mark)
	case o.loop.DenyAction != model.DenyDrop && o.loop.DenyAction != model.DenyReject:
		return fmt.Errorf("--deny-action: %q is neither drop nor reject", o.loop.DenyAction)
	case o.names.MinTTL < 0:
		return errors.New("--dns-min-ttl must not be negative")
	case o.admin.flowHistory < 1:
		return errors.New("--flow-history must be above zero")
	case o.admin.flowLog.MaxBytes < 0:
		return errors.New("--flow-log-max-bytes must not be negative")
	}
	return nil
}

// trust reads a value of --trusted-resolvers.
func (o *options) trust(list string) error {
	for text := range strings.SplitSeq(list, ",") {
		text = strings.TrimSpace(text)
		network, err := netip.ParsePrefix(text)
		if addr, notAddr := netip.ParseAddr(text); notAddr == nil {
			network, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
		}
		if err != nil {
			return fmt.Errorf("%q is neither an address nor a CIDR", text)
		}
		if network.Addr().Is4In6() {
			return fmt.Errorf("%q would match no packet: write it as IPv4", text)
		}
		o.names.Trusted = append(o.names.Trusted, network)
	}
	return nil
}
