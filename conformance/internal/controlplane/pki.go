package controlplane

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net/netip"
	"time"
)

// identity is a certificate and its key.
type identity struct {
	cert            *x509.Certificate
	key             *ecdsa.PrivateKey
	certPEM, keyPEM []byte
}

func newAuthority() (*identity, error) {
	return sign(&x509.Certificate{
		Subject:  pkix.Name{CommonName: "latch-lab"},
		KeyUsage: x509.KeyUsageCertSign,
		IsCA:     true,
	}, nil)
}

// issue makes an identity for a user. With addresses, it can serve the API too.
func (ca *identity) issue(user string, groups []string, addrs ...netip.Addr) (*identity, error) {
	cert := &x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	if len(addrs) > 0 {
		cert.ExtKeyUsage = append(cert.ExtKeyUsage, x509.ExtKeyUsageServerAuth)
		cert.DNSNames = []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc"}
	}
	for _, addr := range addrs {
		cert.IPAddresses = append(cert.IPAddresses, addr.AsSlice())
	}
	return sign(cert, ca)
}

// sign gives template a new key, and has issuer sign it, or with none, itself.
func sign(template *x509.Certificate, issuer *identity) (*identity, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 1, 0)
	template.BasicConstraintsValid = true
	if issuer == nil {
		issuer = &identity{cert: template, key: key}
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, issuer.cert, key.Public(), issuer.key)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(certDER)
	return &identity{
		cert: cert, key: key,
		certPEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		keyPEM:  pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER}),
	}, err
}
