// Package controlplane runs a real etcd and kube-apiserver for tests.
package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

const (
	// Port is where the API server listens.
	Port = 6443
	// Masters is the group whose members may do anything.
	Masters = "system:masters"

	// EtcdURL is where etcd listens, inside the control plane's namespace.
	EtcdURL      = "http://127.0.0.1:2379"
	startTimeout = 3 * time.Minute
)

// Options describe a control plane. It listens on fixed ports, so it needs a
// network namespace of its own.
type Options struct {
	// Dir receives the keys, the kubeconfigs, the logs and etcd's data.
	Dir string
	// Address is the one to listen on and advertise. It must not be a loopback address.
	Address netip.Addr
	// Enter calls a function inside the namespace. If nil, this process must be in it.
	Enter func(func() error) error
	// ServiceCIDRs defaults to 10.96.0.0/16. The certificate has the first address of each.
	ServiceCIDRs []netip.Prefix
	// Authorization defaults to "Node,RBAC".
	Authorization string
	// Flags go to the API server, after all others.
	Flags []string
}

// ControlPlane is a running etcd and, unless it was stopped, API server.
type ControlPlane struct {
	// URL is the API server's.
	URL string
	// CAFile signs every certificate. CertFile and KeyFile are the API server's,
	// which it also shows to kubelets, as a member of Masters.
	CAFile, CertFile, KeyFile string
	// ServiceAccountKeyFile signs service accounts' tokens.
	ServiceAccountKeyFile string

	opts            Options
	ca              *identity
	etcd, apiServer *process
}

// Start returns once the API server is ready.
func Start(opts Options) (*ControlPlane, error) {
	if opts.Enter == nil {
		opts.Enter = func(f func() error) error { return f() }
	}
	if opts.ServiceCIDRs == nil {
		opts.ServiceCIDRs = []netip.Prefix{netip.MustParsePrefix("10.96.0.0/16")}
	}
	c := &ControlPlane{
		URL:                   "https://" + netip.AddrPortFrom(opts.Address, Port).String(),
		CAFile:                filepath.Join(opts.Dir, "ca.crt"),
		CertFile:              filepath.Join(opts.Dir, "apiserver.crt"),
		KeyFile:               filepath.Join(opts.Dir, "apiserver.key"),
		ServiceAccountKeyFile: filepath.Join(opts.Dir, "service-account.key"),
		opts:                  opts,
	}
	err := c.writeKeys()
	if err != nil {
		return nil, fmt.Errorf("make the control plane's keys: %w", err)
	}
	c.etcd, err = c.spawn("etcd", "--data-dir", filepath.Join(opts.Dir, "etcd"),
		"--listen-client-urls", EtcdURL, "--advertise-client-urls", EtcdURL, "--quota-backend-bytes=8589934592")
	if err == nil {
		err = c.StartAPIServer()
	}
	if err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

func (c *ControlPlane) writeKeys() (err error) {
	c.ca, err = newAuthority()
	if err != nil {
		return err
	}
	addrs := []netip.Addr{c.opts.Address, netip.MustParseAddr("127.0.0.1")}
	for _, cidr := range c.opts.ServiceCIDRs {
		addrs = append(addrs, cidr.Masked().Addr().Next())
	}
	server, err := c.ca.issue("kube-apiserver", []string{Masters}, addrs...)
	if err != nil {
		return err
	}
	signer, err := c.ca.issue("service-accounts", nil)
	if err != nil {
		return err
	}
	return errors.Join(
		os.MkdirAll(c.opts.Dir, 0o755),
		os.WriteFile(c.CAFile, c.ca.certPEM, 0o644),
		os.WriteFile(c.CertFile, server.certPEM, 0o644),
		os.WriteFile(c.KeyFile, server.keyPEM, 0o600),
		os.WriteFile(c.ServiceAccountKeyFile, signer.keyPEM, 0o600))
}

// StartAPIServer starts a stopped API server on the same data, with these
// flags for this run only, and returns once it is ready.
func (c *ControlPlane) StartAPIServer(flags ...string) (err error) {
	var services []string
	for _, cidr := range c.opts.ServiceCIDRs {
		services = append(services, cidr.String())
	}
	c.apiServer, err = c.spawn("kube-apiserver", slices.Concat([]string{
		"--etcd-servers=" + EtcdURL,
		"--bind-address=" + c.opts.Address.String(),
		"--advertise-address=" + c.opts.Address.String(),
		"--service-cluster-ip-range=" + strings.Join(services, ","),
		"--authorization-mode=" + cmp.Or(c.opts.Authorization, "Node,RBAC"),
		"--client-ca-file=" + c.CAFile,
		"--tls-cert-file=" + c.CertFile,
		"--tls-private-key-file=" + c.KeyFile,
		"--kubelet-client-certificate=" + c.CertFile,
		"--kubelet-client-key=" + c.KeyFile,
		"--kubelet-preferred-address-types=InternalIP",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + c.ServiceAccountKeyFile,
		"--service-account-signing-key-file=" + c.ServiceAccountKeyFile,
	}, c.opts.Flags, flags)...)
	if err != nil {
		return err
	}
	return c.awaitReady()
}

func (c *ControlPlane) awaitReady() error {
	cfg, err := c.Config("admin", Masters)
	if err != nil {
		return err
	}
	client, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return err
	}
	client.Timeout = 10 * time.Second
	defer client.CloseIdleConnections()
	for deadline := time.After(startTimeout); ; {
		err := ready(client, c.URL)
		if err == nil {
			return nil
		}
		select {
		case <-c.etcd.done:
			return c.etcd.failure("ended")
		case <-c.apiServer.done:
			return c.apiServer.failure("ended")
		case <-deadline:
			return c.apiServer.failure(fmt.Sprintf("is not ready after %s (%v)", startTimeout, err))
		case <-time.After(200 * time.Millisecond):
		}
	}
}

func ready(client *http.Client, url string) error {
	response, err := client.Get(url + "/readyz")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusOK {
		return errors.New(string(body))
	}
	return nil
}

// APIServerPid returns the process id of the API server that was last started.
func (c *ControlPlane) APIServerPid() int { return c.apiServer.Pid }

// StopAPIServer kills the API server and leaves etcd running.
func (c *ControlPlane) StopAPIServer() { c.apiServer.kill() }

// SignalAPIServer sends a signal: SIGSTOP makes a server that hangs, until SIGCONT.
func (c *ControlPlane) SignalAPIServer(signal os.Signal) error { return c.apiServer.Signal(signal) }

// Stop kills both programs. The directory stays.
func (c *ControlPlane) Stop() {
	c.apiServer.kill()
	c.etcd.kill()
}

// Config returns a client configuration for a user. It dials from inside the
// control plane's namespace, so it works wherever this process is.
func (c *ControlPlane) Config(user string, groups ...string) (*rest.Config, error) {
	id, err := c.ca.issue(user, groups)
	if err != nil {
		return nil, err
	}
	return &rest.Config{
		Host:            c.URL,
		TLSClientConfig: rest.TLSClientConfig{CAData: c.ca.certPEM, CertData: id.certPEM, KeyData: id.keyPEM},
		QPS:             -1,
		Proxy:           http.ProxyURL(nil),
		Dial: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = c.opts.Enter(func() (err error) {
				conn, err = new(net.Dialer).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
	}, nil
}

// Kubeconfig writes a self-contained kubeconfig for a user, and returns its path.
func (c *ControlPlane) Kubeconfig(user string, groups ...string) (string, error) {
	id, err := c.ca.issue(user, groups)
	if err != nil {
		return "", err
	}
	const name = "lab"
	file := filepath.Join(c.opts.Dir, strings.ReplaceAll(user, ":", "-")+".kubeconfig")
	return file, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: c.URL, CertificateAuthorityData: c.ca.certPEM}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {ClientCertificateData: id.certPEM, ClientKeyData: id.keyPEM}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, file)
}
