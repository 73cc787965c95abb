// Package hubclient connects a daemon to the replicas of latch-hub.
package hubclient

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/utils/clock"
)

// Config says where the hub is.
type Config struct {
	// Address is HOST:PORT. A HOST of the form NAME.NAMESPACE.svc stands for that Service's endpoints.
	Address string
	// Namespace is the hub's, unless Address names a Service.
	Namespace string
	// TokenFile holds the daemon's token. Without it, the API server is asked for one.
	TokenFile string
}

// Check refuses an Address that is neither empty nor usable.
func (c Config) Check() error {
	if c.Address == "" {
		return nil
	}
	_, _, err := c.service()
	return err
}

// service returns the Service that Address names, if it names one, and the hub's namespace.
func (c Config) service() (name, namespace string, _ error) {
	host, port, err := net.SplitHostPort(c.Address)
	if _, notNumber := strconv.ParseUint(port, 10, 16); err != nil || notNumber != nil || host == "" {
		return "", "", fmt.Errorf("%q is not HOST:PORT", c.Address)
	}
	labels := strings.Split(host, ".")
	switch {
	case labels[len(labels)-1] != "svc":
		return "", c.Namespace, nil
	case len(labels) != 3 || slices.Contains(labels, ""):
		return "", "", fmt.Errorf("%q is not NAME.NAMESPACE.svc", host)
	}
	return labels[0], labels[1], nil
}

// Client holds at most one connection to each replica, which all its callers share.
type Client struct {
	directory *directory
	token     *token
	dial      func(ctx context.Context, network, address string) (net.Conn, error)
	log       *slog.Logger

	mu    sync.Mutex
	links map[string]*link // by address
}

// New returns a Client for the named node. It makes no request.
func New(c Config, cluster *rest.Config, node string, log *slog.Logger) (*Client, error) {
	service, namespace, err := c.service()
	if err != nil {
		return nil, err
	}
	api, err := rest.UnversionedRESTClientFor(dynamic.ConfigFor(cluster))
	if err != nil {
		return nil, fmt.Errorf("set up a client for %s: %w", cluster.Host, err)
	}
	client := &Client{
		directory: &directory{api: api, service: service, namespace: namespace, address: c.Address},
		token:     &token{file: c.TokenFile, api: api, namespace: namespace, node: node},
		dial:      cluster.Dial, log: log, links: map[string]*link{},
	}
	if client.dial == nil {
		client.dial = new(net.Dialer).DialContext
	}
	return client, nil
}

// Namespace returns the one that Latch is installed in.
func (c *Client) Namespace() string { return c.directory.namespace }

// Replica returns a connection to a replica that has shown a published certificate and
// accepted this daemon's token. It tries each once, in random order, and avoid last.
func (c *Client) Replica(ctx context.Context, avoid string) (*Conn, error) {
	ready, unready, err := c.directory.replicas(ctx)
	if err != nil {
		return nil, err
	}
	addresses := slices.Concat(shuffled(ready), shuffled(unready))
	if i := slices.Index(addresses, avoid); i >= 0 {
		addresses = append(slices.Delete(addresses, i, i+1), avoid)
	}
	var failures []string
	for _, address := range addresses {
		conn, err := c.connect(ctx, address)
		if err == nil {
			c.directory.noteSuccess()
			return conn, nil
		}
		failures = append(failures, err.Error())
	}
	slices.Sort(failures)
	return nil, errors.New(strings.Join(failures, "; "))
}

func shuffled(list []string) []string {
	list = slices.Clone(list)
	rand.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	return list
}

var leaderBackoff = wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 2 * time.Second, Steps: math.MaxInt32}

const (
	backoffReset = 30 * time.Second
	logInterval  = time.Minute
)

// WithLeader runs call on the elected replica, and again after a pause whenever it returns,
// until ctx ends. The log names the work as name.
func (c *Client) WithLeader(ctx context.Context, name string, call func(context.Context, grpc.ClientConnInterface) error) {
	var last string // the address of the last leader, which may hang
	var logged time.Time
	_ = leaderBackoff.DelayWithReset(clock.RealClock{}, backoffReset).Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		conn, err := c.Leader(ctx, last)
		if err == nil {
			defer conn.Close()
			last = conn.Address
			err = call(ctx, conn)
		}
		if err != nil && ctx.Err() == nil && time.Since(logged) > logInterval {
			logged = time.Now()
			c.log.Warn("not reporting to the hub's leader", "work", name, "error", err)
		}
		return false, nil
	})
}

// Leader is Replica for the elected one.
func (c *Client) Leader(ctx context.Context, avoid string) (*Conn, error) {
	first, err := c.Replica(ctx, avoid)
	if err != nil || first.hello.Elected {
		return first, err
	}
	first.Close()
	if first.hello.Leader == "" {
		return nil, errors.New("no replica is elected")
	}
	conn, err := c.connect(ctx, first.hello.Leader)
	if err == nil && !conn.hello.Elected {
		conn.Close()
		return nil, fmt.Errorf("the replica at %s is no longer elected", conn.Address)
	}
	return conn, err
}
