package hubclient

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
)

const (
	readTimeout = 3 * time.Second
	// Reads are spaced by a quarter of the time for which no replica has answered, within these bounds.
	minReadInterval, maxReadInterval = 500 * time.Millisecond, 30 * time.Second
)

// directory knows the replicas' addresses and certificates. It asks the API
// server's cache, and only when a daemon wants a connection.
type directory struct {
	api                *rest.RESTClient
	service, namespace string
	// address is the only one, if there is no service.
	address string
	roots   atomic.Pointer[x509.CertPool]

	mu             sync.Mutex // held through a read
	ready, unready []string
	err            error
	nextRead       time.Time
	// tryingSince is the first read since a replica last answered.
	tryingSince time.Time
}

// replicas returns at least one address. While the API server is away, it returns the last that it knew.
func (d *directory) replicas(ctx context.Context) (ready, unready []string, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if now := time.Now(); now.After(d.nextRead) {
		if d.tryingSince.IsZero() {
			d.tryingSince = now
		}
		d.err = d.read(ctx)
		d.nextRead = time.Now().Add(wait.Jitter(min(max(now.Sub(d.tryingSince)/4, minReadInterval), maxReadInterval), 0.5))
	}
	if len(d.ready)+len(d.unready) == 0 || d.roots.Load() == nil {
		return nil, nil, d.err
	}
	return d.ready, d.unready, nil
}

func (d *directory) noteSuccess() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tryingSince = time.Time{}
	if soon := time.Now().Add(minReadInterval); soon.Before(d.nextRead) {
		d.nextRead = soon
	}
}

func (d *directory) read(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	if err := d.readAddresses(ctx); err != nil {
		return fmt.Errorf("find the hub's Service %s/%s: %w", d.namespace, d.service, err)
	}
	published, err := do[corev1.ConfigMap](ctx, d.get("/api/v1", "configmaps").Name(hubv1.Name))
	if err != nil {
		return fmt.Errorf("read the hub's certificates from namespace %s: %w", d.namespace, err)
	}
	roots := x509.NewCertPool()
	for _, certificates := range published.Data {
		roots.AppendCertsFromPEM([]byte(certificates))
	}
	d.roots.Store(roots)
	return nil
}

func (d *directory) readAddresses(ctx context.Context) error {
	if d.service == "" {
		d.ready = []string{d.address}
		return nil
	}
	request := d.get("/apis/discovery.k8s.io/v1", "endpointslices").Param("labelSelector", discoveryv1.LabelServiceName+"="+d.service)
	list, err := do[discoveryv1.EndpointSliceList](ctx, request)
	if err != nil {
		return err
	}
	d.ready, d.unready = nil, nil
	for _, slice := range list.Items {
		for _, e := range slice.Endpoints {
			if len(slice.Ports) == 0 || len(e.Addresses) == 0 {
				continue
			}
			address := net.JoinHostPort(e.Addresses[0], strconv.Itoa(int(ptr.Deref(slice.Ports[0].Port, 0))))
			// A pod counts as unready while its node has no pod network, though the hub needs none.
			if ptr.Deref(e.Conditions.Ready, true) {
				d.ready = append(d.ready, address)
			} else {
				d.unready = append(d.unready, address)
			}
		}
	}
	if len(d.ready)+len(d.unready) == 0 {
		return errors.New("it has no endpoints")
	}
	return nil
}

func (d *directory) get(group, resource string) *rest.Request {
	return d.api.Get().AbsPath(group).Namespace(d.namespace).Resource(resource).Param("resourceVersion", "0")
}

// do makes a request and decodes its answer.
func do[T any](ctx context.Context, request *rest.Request) (*T, error) {
	result := request.SetHeader("Accept", "application/json").MaxRetries(0).Do(ctx)
	if err := result.Error(); err != nil {
		return nil, err
	}
	body, _ := result.Raw()
	answer := new(T)
	return answer, json.Unmarshal(body, answer)
}
