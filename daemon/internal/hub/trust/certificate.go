package trust

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"regexp"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/retry"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
)

const (
	publishInterval = 5 * time.Second
	// clockSkew is how far a node's clock may be behind a replica's.
	clockSkew = 24 * time.Hour
)

// Certificate is a replica's TLS identity. Its key never leaves memory. The certificate is
// self-signed, and daemons trust it because it is in a ConfigMap that only the hub writes.
type Certificate struct {
	ConfigMaps coreclient.ConfigMapInterface
	// Owners go on the ConfigMap, so that it is deleted with them.
	Owners []metav1.OwnerReference
	// Address is the replica's, and names its entry in the ConfigMap.
	Address string
	// Lifetime is how long a certificate is valid. It is replaced after a third of that.
	Lifetime time.Duration
	Log      *slog.Logger

	serving atomic.Pointer[tls.Certificate]
	// newest is served once it is published. previous stays published for handshakes under way.
	newest, previous *tls.Certificate
	// failing is set if the last attempt to check or publish the certificate failed.
	failing atomic.Bool
}

// Expiry returns when the served certificate expires, or zero if none is published yet.
func (c *Certificate) Expiry() time.Time {
	if serving := c.serving.Load(); serving != nil {
		return serving.Leaf.NotAfter
	}
	return time.Time{}
}

// Run keeps a valid certificate published until ctx ends, and then withdraws it.
func (c *Certificate) Run(ctx context.Context) {
	for {
		err := c.renew(ctx)
		if failedBefore := c.failing.Swap(err != nil); err != nil && !failedBefore && ctx.Err() == nil {
			c.Log.Warn("cannot publish the certificate", "error", err)
		}
		select {
		case <-time.After(min(publishInterval, c.Lifetime/6)):
		case <-ctx.Done():
			if err := c.publish(context.WithoutCancel(ctx), ""); err != nil {
				c.Log.Warn("cannot withdraw the certificate", "error", err)
			}
			return
		}
	}
}

func (c *Certificate) renew(ctx context.Context) error {
	if c.newest == nil || time.Until(c.newest.Leaf.NotAfter) < c.Lifetime*2/3 {
		fresh, err := selfSign(c.Lifetime)
		if err != nil {
			return err
		}
		c.newest, c.previous = fresh, c.serving.Load()
	}
	chain := []*x509.Certificate{c.newest.Leaf}
	if c.previous != nil {
		chain = append(chain, c.previous.Leaf)
	}
	entry, err := cert.EncodeCertificates(chain...)
	if err != nil {
		return err
	}
	if err := c.publish(ctx, string(entry)); err != nil {
		return err
	}
	c.serving.Store(c.newest)
	return nil
}

var notInKey = regexp.MustCompile(`[^-.a-zA-Z0-9]`)

// publish sets this replica's entry, or removes it if entry is empty. It drops the entries that have expired.
func (c *Certificate) publish(ctx context.Context, entry string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		published, err := c.ConfigMaps.Get(ctx, hubv1.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			if entry == "" {
				return nil
			}
			published, err = c.createConfigMap(ctx)
		}
		if err != nil {
			return err
		}
		data := map[string]string{}
		maps.Copy(data, published.Data)
		data[notInKey.ReplaceAllString(c.Address, "_")+".crt"] = entry
		maps.DeleteFunc(data, func(_, entry string) bool {
			chain, err := cert.ParseCertsPEM([]byte(entry))
			return err != nil || time.Now().After(chain[0].NotAfter)
		})
		if maps.Equal(data, published.Data) {
			return nil
		}
		published.Data = data
		_, err = c.ConfigMaps.Update(ctx, published, metav1.UpdateOptions{})
		return err
	})
}

// createConfigMap applies rather than creates, since only then can RBAC limit the right to one name.
func (c *Certificate) createConfigMap(ctx context.Context) (*corev1.ConfigMap, error) {
	body, err := json.Marshal(corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: metav1.ObjectMeta{Name: hubv1.Name, OwnerReferences: c.Owners},
	})
	if err != nil {
		return nil, err
	}
	return c.ConfigMaps.Patch(ctx, hubv1.Name, types.ApplyPatchType, body, metav1.PatchOptions{FieldManager: hubv1.Name})
}

// selfSign returns a certificate that can sign no other.
func selfSign(lifetime time.Duration) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, fmt.Errorf("make a key: %w", err)
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: hubv1.Name}, DNSNames: []string{hubv1.Name},
		NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(lifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, fmt.Errorf("sign a certificate: %w", err)
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}
