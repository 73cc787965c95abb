//go:build e2e

package apiserver

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/conformance/internal/controlplane"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

func adminClient() *kubernetes.Clientset {
	return kubernetes.NewForConfigOrDie(must.Get(plane.Config("admin", controlplane.Masters)))
}

// tokenOf returns a service account's token, bound to a node unless that is empty.
func tokenOf(t *testing.T, namespace, account, audience, node string) string {
	apply(t, namespace, `{apiVersion: v1, kind: ServiceAccount, metadata: {name: `+account+`}}`)
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: []string{audience}}}
	if node != "" {
		request.Spec.BoundObjectRef = &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Node", Name: node}
	}
	answer, err := adminClient().CoreV1().ServiceAccounts(namespace).CreateToken(t.Context(), account, request, metav1.CreateOptions{})
	must.NoError(t, err)
	return answer.Status.Token
}

// dial connects as a daemon does, by the published certificates.
func (r *replica) dial(token string) (context.Context, *grpc.ClientConn) {
	published, err := adminClient().CoreV1().ConfigMaps("kube-system").Get(r.t.Context(), hubv1.Name, metav1.GetOptions{})
	must.NoError(r.t, err)
	roots := x509.NewCertPool()
	for _, text := range published.Data {
		roots.AppendCertsFromPEM([]byte(text))
	}
	conn := must.Get(grpc.NewClient("passthrough:///"+r.address(),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return dialOnPlane(ctx, "tcp", address) }),
		grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: roots, ServerName: hubv1.Name}))))
	r.t.Cleanup(func() { conn.Close() })
	return metadata.AppendToOutgoingContext(r.t.Context(), "authorization", "Bearer "+token), conn
}

func TestOnlyADaemonsTokenOpensTheHub(t *testing.T) {
	l, shop := lab.New(t), newNamespace(t)
	hub, node := startReplica(t, l, 0, "--token-recheck=1s"), newMember(t, l)
	good := tokenOf(t, "kube-system", "latch", hubv1.Name, node.Name)
	must.Become(t, "the replica leads", func() bool { return hub.metric("latch_hub_leader") == 1 })
	for name, token := range map[string]string{
		"none":                  "",
		"an ordinary pod's":     tokenOf(t, shop, "default", hubv1.Name, node.Name),
		"a namesake's":          tokenOf(t, shop, "latch", hubv1.Name, node.Name),
		"the API server's":      tokenOf(t, "kube-system", "latch", "https://kubernetes.default.svc", node.Name),
		"one bound to nothing":  tokenOf(t, "kube-system", "latch", hubv1.Name, ""),
		"one with its end gone": good[:len(good)-8] + "AAAAAAAA",
	} {
		ctx, conn := hub.dial(token)
		_, readErr := must.Get(hubv1.NewFeedServiceClient(conn).Follow(ctx, &hubv1.FollowRequest{})).Recv()
		_, writeErr := must.Get(hubv1.NewStatusServiceClient(conn).Acknowledge(ctx)).Recv()
		if status.Code(readErr) != codes.Unauthenticated || status.Code(writeErr) != codes.Unauthenticated {
			t.Errorf("with %s, reading gives %v and writing %v", name, readErr, writeErr)
		}
	}

	ctx, conn := hub.dial(good)
	feed := must.Get(hubv1.NewFeedServiceClient(conn).Follow(ctx, &hubv1.FollowRequest{}))
	_, err := feed.Recv()
	must.NoError(t, err)
	reports := must.Get(hubv1.NewStatusServiceClient(conn).Acknowledge(ctx))
	must.NoError(t, reports.Send(&hubv1.AcknowledgeRequest{Stalled: &hubv1.Cause{Message: strings.Repeat("x", hubv1.MaxRequest)}}))
	if _, err := reports.Recv(); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("a request past the limit gives %v", err)
	}

	remove(t, parse(t, "", `{apiVersion: v1, kind: Node, metadata: {name: `+node.Name+`}}`))
	for deadline := time.Now().Add(must.Patience()); err == nil; _, err = feed.Recv() {
		if time.Now().After(deadline) {
			t.Fatal("the feed outlasts its node")
		}
	}
}

func TestCertificatesAreRenewedAndVerified(t *testing.T) {
	l := lab.New(t)
	hub := startReplica(t, l, 0, "--certificate-lifetime=3s", "--rebalance-interval=1s")
	node := startMember(t, l)
	time.Sleep(4 * time.Second)
	node.Restart(hubService)
	awaitHub(t, node, hub)

	// A replica that cannot publish its certificate is a stranger. This one publishes in another namespace.
	elsewhere := newNamespace(t)
	stranger := newReplica(t, l, 1, "--namespace="+elsewhere)
	stranger.kubeconfig = must.Get(plane.Kubeconfig("admin", controlplane.Masters))
	stranger.start()
	node.Restart("--hub=" + stranger.address())
	if source := node.Status().Source; source.Hub != "" || !strings.Contains(fmt.Sprint(source.Problems), "certificate") {
		t.Errorf("the source is %+v", source)
	}
}
